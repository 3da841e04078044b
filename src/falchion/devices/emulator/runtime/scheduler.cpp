// Runs a cluster's threads as fibers. The order depends only on the seed, and is chosen to expose races: one
// warp runs as far ahead as it can, and asynchronous work completes only when no thread can run.
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/errors.cpp"

namespace fl_emulator {

constexpr size_t stack_bytes = 256 << 10;

static std::vector<jmp_buf*> fiber_starts;  // Fibers last as long as the process.
static std::vector<Warp*> runnable;         // The last runs first.
static u64 random_state;

static u32 random_below(u64 bound) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * bound >> 32;
}

static void make_ready(Warp& warp, u32 lanes) {
  warp.ready |= lanes;
  if (!warp.scheduled) runnable.push_back(&warp);
  warp.scheduled = true;
}

void wake(Warp& warp) { make_ready(warp, warp.present); }

// Their warps run next, in a random order that lets one CTA get ahead of its peers. Empties the list.
void wake(std::vector<Thread*>& threads) {
  const size_t first = runnable.size();
  for (Thread* thread : threads) make_ready(*thread->warp, 1u << thread->index % warp_size);
  for (size_t i = first + 1; i < runnable.size(); ++i)
    std::swap(runnable[i], runnable[first + random_below(i - first + 1)]);
  if (first < runnable.size())
    std::partition(
        runnable.begin() + first, runnable.end(),
        [ahead = runnable.back()->lanes->block](Warp* warp) { return warp->lanes->block != ahead; });
  threads.clear();
}

static void land(size_t position) {
  const Event event = std::move(events[position]);
  events.erase(events.begin() + position);
  self = event.issuer;
  const HwCall later = self->hw_call;
  self->hw_call = event.hw_call;
  event.land();
  self->hw_call = later;
}

// Delivers the remote arrivals that `chosen` picks among the first `count` events.
template <class Chosen>
static void land_arrivals(size_t count, Chosen chosen) {
  Thread* const running = self;
  for (size_t i = 0; i < count;) {
    if (events[i].kind == Event::remote_arrival && chosen(events[i])) {
      land(i);
      --count;
    } else {
      ++i;
    }
  }
  self = running;
}

void land_remote_arrivals() {
  land_arrivals(events.size(), [](const Event&) { return true; });
}

// Arrivals go first, so that a stage that is released too early is refilled while it is still in use.
static void land_awaited_event() {
  size_t chosen = 0, candidates = 0;
  for (size_t i = 0; i < events.size(); ++i) {
    const Event& event = events[i];
    if (event.barrier && event.barrier->waiting.empty()) continue;
    if (event.kind == Event::remote_arrival) {
      // Arrivals from one warp to one CTA keep their order.
      return land_arrivals(i + 1, [from = event.issuer->warp, to = event.barrier->block](const Event& other) {
        return other.issuer->warp == from && other.barrier->block == to;
      });
    }
    if (random_below(++candidates) == 0) chosen = i;
  }
  if (!candidates) fail_in_deadlock();
  land(chosen);
}

[[noreturn]] static void run_next_thread() {
  while (runnable.empty() || !runnable.back()->ready) {
    if (!runnable.empty()) {
      runnable.back()->scheduled = false;
      runnable.pop_back();
    } else if (cluster_meeting.running) {
      land_awaited_event();
    } else {
      _longjmp(host, 1);
    }
  }
  Warp& warp = *runnable.back();
  const u32 from_random_lane = warp.ready & ~0u << random_below(warp_size);
  const int lane = __builtin_ctz(from_random_lane ? from_random_lane : warp.ready);
  warp.ready &= ~(1u << lane);
  self = &warp.lanes[lane];
  _longjmp(*self->resume, 1);
}

// Returns once something has woken this thread.
void suspend() {
  self->resume = &self->paused;
  if (!_setjmp(self->paused)) run_next_thread();
}

// Wakes the threads and lets them run before this one goes on.
void yield_to(std::vector<Thread*>& threads) {
  make_ready(*self->warp, 1u << self->index % warp_size);
  wake(threads);
  suspend();
}

// Joins the other lanes at a warp-wide instruction. The last lane to arrive must wake them all.
bool last_of_warp(void* operands) {
  Warp& warp = *self->warp;
  if (warp.met) {
    const Thread& other = warp.lanes[__builtin_ctz(warp.met)];
    if (other.hw_call.name != self->hw_call.name && strcmp(other.hw_call.name, self->hw_call.name))
      fail("its warp has diverged: thread %d is in %s", other.index, describe(other.hw_call).c_str());
  }
  self->operands = operands;
  warp.met |= 1u << self->index % warp_size;
  if (warp.met != warp.present) return false;
  warp.met = 0;
  return true;
}

// makecontext is the portable way onto a new stack, but switching contexts takes a system call. So a fiber
// is entered that way once, marks its start, and from then on is reached by _longjmp.
static jmp_buf fiber_creator;

static void fiber_main() {
  jmp_buf start;
  fiber_starts.push_back(&start);
  if (!_setjmp(start)) _longjmp(fiber_creator, 1);
  launch.kernel->body(launch.params);
  exit_thread();
  run_next_thread();
}

static bool add_fiber() {
  void* stack =
      mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, getpagesize(), PROT_NONE)) return false;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  // Staggered, or the tops of all stacks would compete for the same few cache lines.
  context.uc_stack.ss_size = stack_bytes - fiber_starts.size() % 64 * 576;
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(fiber_creator)) setcontext(&context);
  return true;
}

static void set_up_block(Block& block, int index, std::vector<Thread*>& threads) {
  block.index = index;
  block.rank = index % launch.cluster;
  block.storage.assign(launch.shared_bytes + 1024, poison);
  block.shared = block.storage.data() + -reinterpret_cast<std::uintptr_t>(block.storage.data()) % 1024;
  block.cells.resize(launch.shared_bytes / cell_bytes + 1);
  block.threads.resize(launch.threads);
  block.warps.resize((launch.threads + warp_size - 1) / warp_size);
  block.meeting.running = launch.threads;
  // ptxas gives a kernel that uses setmaxnreg all the registers that its launch bounds allow.
  const int registers = 65536 / (launch.kernel->threads * launch.kernel->resident) / 8 * 8;
  for (int i = 0; i < launch.threads; ++i) {
    Thread& thread = block.threads[i];
    thread.index = i;
    thread.block = &block;
    thread.warp = &block.warps[i / warp_size];
    thread.warp->lanes = &thread - i % warp_size;
    thread.warp->present |= 1u << i % warp_size;
    thread.warp->registers = registers < 256 ? registers : 256;
    thread.resume = fiber_starts[threads.size()];
    threads.push_back(&thread);
  }
}

static void run_cluster(int first_block) {
  std::vector<Thread*> threads;
  cluster.resize(launch.cluster);
  for (int rank = 0; rank < launch.cluster; ++rank) set_up_block(cluster[rank], first_block + rank, threads);
  cluster_meeting = {threads.size(), {}};
  wake(threads);
  if (!_setjmp(host)) run_next_thread();
  self = nullptr;
  runnable.clear();
  events.clear();
  cluster.clear();
}

// Returns what went wrong, or null. Only one call may be under way at a time.
extern "C" [[gnu::visibility("default")]] const char* fl_emulator_launch(const Launch* wanted) {
  struct alignas(64) Line {  // The alignment that tensor maps need.
    u8 bytes[64];
  };
  std::vector<Line> params(wanted->params_bytes / sizeof(Line) + 1);
  launch = *wanted;
  launch.params = static_cast<u8*>(memcpy(params.data(), wanted->params, wanted->params_bytes));
  if (launch.threads > launch.kernel->threads) return "the block has more threads than FL_KERNEL declares";
  while (fiber_starts.size() < size_t(launch.threads * launch.cluster))
    if (!add_fiber()) return "there is no memory for the threads' stacks";

  const SignalGuard guard;
  random_state = launch.seed;
  message[0] = 0;
  // Clusters run one after another, from a random one, forwards or backwards.
  const u64 clusters = launch.blocks / launch.cluster;
  const u64 step = random_below(2) ? 1 : clusters - 1, first = random_below(clusters);
  for (u64 i = 0; i < clusters && !message[0]; ++i)
    run_cluster((first + i * step) % clusters * launch.cluster);
  fflush(stdout);
  return message[0] ? message : nullptr;
}

}  // namespace fl_emulator
