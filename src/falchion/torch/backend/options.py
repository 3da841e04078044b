"""The backend's own entries in torch.compile's `options`."""

from typing import Any, NamedTuple

from falchion.core.errors import ArgumentError

# What each may be given, in lower case, and what that means.
_VALUES: dict[str, dict[str, Any]] = {
    "offload": {"auto": "auto", "always": "always", "never": "never", "true": "always", "false": "never"},
    "batch_invariant": {"true": True, "false": False},
}


class Options(NamedTuple):
    offload: str = "auto"
    batch_invariant: bool = False

    @staticmethod
    def taken_from(options: dict[str, Any]) -> "Options":
        """Leaves Inductor's."""
        ours = {}
        for key in [key for key in options if key.lower().startswith("falchion")]:
            name, value = key.lower()[len("falchion.") :], options.pop(key)
            if str(value).lower() not in _VALUES.get(name, ()):
                raise ArgumentError(
                    f"options has {key!r}: {value!r}; expected 'falchion.offload', with one of 'auto', "
                    "'always' and 'never', or 'falchion.batch_invariant', with True or False"
                )
            ours[name] = _VALUES[name][str(value).lower()]
        # PyTorch's kernels make no such promise.
        if ours.get("batch_invariant") and ours.setdefault("offload", "always") != "always":
            raise ArgumentError(
                f"falchion.offload is {ours['offload']!r}; expected 'always' with falchion.batch_invariant"
            )
        return Options(**ours)
