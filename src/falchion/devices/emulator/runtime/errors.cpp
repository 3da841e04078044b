// Turns a kernel's faults, signals included, into a message for the caller.
#include <pthread.h>
#include <signal.h>

#include <cstdarg>
#include <cstdio>

#include "runtime/machine.h"

namespace fl_emulator {

static jmp_buf host;  // Where a cluster's end, or its failure, returns to.
static char message[8192];
static volatile sig_atomic_t interrupted;

std::string format(const char* text, ...) {
  char formatted[1024];
  va_list arguments;
  va_start(arguments, text);
  vsnprintf(formatted, sizeof formatted, text, arguments);
  va_end(arguments);
  return formatted;
}

static const char* file_of(const Site& site) { return site.file + (strncmp(site.file, "./", 2) ? 0 : 2); }

std::string describe(const HwCall& hw_call) {
  return format("%s at %s:%d", hw_call.name, file_of(hw_call.site), hw_call.site.line);
}

// The fibers are simply abandoned. This allocates nothing, because signal handlers call it.
void fail(const char* text, ...) {
  char what[1024];
  va_list arguments;
  va_start(arguments, text);
  vsnprintf(what, sizeof what, text, arguments);
  va_end(arguments);
  const HwCall& hw_call = self->hw_call;
  char where[512] = "";
  if (hw_call.name)
    snprintf(where, sizeof where, " (%s at %s:%d)", hw_call.name, file_of(hw_call.site), hw_call.site.line);
  snprintf(message, sizeof message, "block %d, thread %d: %s%s", self->block->index, self->index, what,
           where);
  _longjmp(host, 1);
}

static std::string describe_wait(const Thread& thread) {
  if (thread.exited) return "exited";
  const Barrier* barrier = thread.awaited;
  if (!barrier) return describe(thread.hw_call);
  return describe(thread.hw_call) +
         format(", on the barrier at shared byte %u, whose phase %d lacks %d of %d arrivals and %d bytes",
                barrier->address, barrier->phase, barrier->missing_arrivals, barrier->arrivals,
                barrier->missing_bytes);
}

void fail_in_deadlock() {
  {
    std::string report = "deadlock";
    for (const Block& block : cluster) {
      for (int first = 0, last = 0; first < launch.threads; first = ++last) {
        const std::string wait = describe_wait(block.threads[first]);
        while (last + 1 < launch.threads && describe_wait(block.threads[last + 1]) == wait) ++last;
        report += format("\n  block %d, ", block.index);
        report += first == last ? format("thread %d: ", first) : format("threads %d to %d: ", first, last);
        report += wait;
      }
    }
    snprintf(message, sizeof message, "%s", report.c_str());
  }
  _longjmp(host, 1);
}

void require(const char* instruction, int capability, Site site) {
  self->hw_call = {instruction, site};
  if (launch.capability < capability)
    fail("sm%d lacks this instruction, which needs sm%d", launch.capability, capability);
  if (interrupted) fail("interrupted");
}

void require_hopper(const char* instruction, Site site) {
  require(instruction, 90, site);
  if (launch.capability != 90) fail("sm%d lacks this instruction, which only sm90 has", launch.capability);
}

// While one exists, a crash in a kernel fails the launch and Ctrl-C ends it. Other threads' signals are
// passed on.
class SignalGuard {
 public:
  SignalGuard() {
    owner = pthread_self();
    interrupted = false;
    // A handler needs a stack of its own when a fiber's has overflowed.
    static char memory[1 << 17];
    stack_t stack = {};
    stack.ss_sp = memory;
    stack.ss_size = sizeof memory;
    sigaltstack(&stack, &earlier_stack);
    struct sigaction action = {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int number : numbers) {
      sigaction(number, nullptr, &earlier[number]);
      const bool unhandled = earlier[number].sa_handler == SIG_DFL || earlier[number].sa_handler == SIG_IGN;
      if (number != SIGINT || !unhandled) sigaction(number, &action, nullptr);
    }
  }

  ~SignalGuard() {
    for (int number : numbers) sigaction(number, &earlier[number], nullptr);
    sigaltstack(&earlier_stack, nullptr);
  }

 private:
  static void handle(int number, siginfo_t* info, void* context) {
    const struct sigaction& next = earlier[number];
    if (number == SIGINT) {
      interrupted = true;
      return next.sa_flags & SA_SIGINFO ? next.sa_sigaction(number, info, context) : next.sa_handler(number);
    }
    if (!self || !pthread_equal(pthread_self(), owner)) {
      sigaction(number, &next, nullptr);  // The faulting instruction runs again, and that handler gets it.
      return;
    }
    const char* after = self->hw_call.name ? ", after its last call into hw" : "";
    if (number == SIGFPE) fail("divides an integer by zero%s", after);
    if (number == SIGILL || number == SIGTRAP) fail("traps%s", after);
    fail("touches the invalid address %p or overflows its stack%s", info->si_addr, after);
  }

  static constexpr int numbers[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGINT};
  static inline struct sigaction earlier[NSIG];
  static inline pthread_t owner;
  stack_t earlier_stack;
};

}  // namespace fl_emulator
