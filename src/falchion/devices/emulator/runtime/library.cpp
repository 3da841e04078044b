// The runtime is one translation unit: it compiles sooner, and its small functions are inlined.
#define _XOPEN_SOURCE 700  // For makecontext on macOS.
#define _DARWIN_C_SOURCE
#undef _FORTIFY_SOURCE  // Its _longjmp refuses to change stacks.

#include "runtime/scheduler.cpp"
#include "runtime/threads.cpp"
#include "runtime/memory.cpp"
#include "runtime/mbarrier.cpp"
#include "runtime/tma.cpp"
#include "runtime/tensor_cores.cpp"
