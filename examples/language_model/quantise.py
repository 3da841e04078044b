"""Quantises a small language model, and prints its perplexity and an answer, before and after.

It needs transformers, and downloads the model. Without a GPU it runs on the cpu device, slowly.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import falchion.torch as ft

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("formats", nargs="*", default=["uint4:64"], metavar="DTYPE:GROUP")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=2048, help="of Python's language reference, to be scored")
parser.add_argument("--new-tokens", type=int, default=12)
options = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(options.model)
original = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
text = tokenizer(topics["execmodel"], return_tensors="pt").input_ids[:, : options.tokens].to(device)
question = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(
    question, add_generation_prompt=True, return_dict=True, return_tensors="pt"
).to(device)


@torch.no_grad()
def report(name, model):
    perplexity = model(text, labels=text).loss.exp()
    tokens = model.generate(**prompt, max_new_tokens=options.new_tokens, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"{name:>10}: perplexity {perplexity:.2f} on {text.numel()} tokens; {answer!r}", flush=True)


report("original", original)
for name in options.formats:
    kind, _, group = name.partition(":")
    report(name, ft.quantize_(copy.deepcopy(original), kind, int(group or 128)))
