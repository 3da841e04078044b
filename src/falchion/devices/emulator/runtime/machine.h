// The state of the one cluster that is running, and the declarations that the runtime's files share.
#pragma once
#include <setjmp.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "runtime/interface.h"

namespace fl_emulator {

constexpr int warp_size = 32;
constexpr int cell_bytes = 16;  // The granularity of swizzles, and of tracking shared memory's users.
constexpr u8 poison = 0xFF;     // NaN in every float type.

struct Thread;
struct Warp;
struct Block;

// The bytes that a parameter's tensor spans. Mirrored in launch.py.
struct Array {
  const char* name;
  std::uintptr_t low, high;
  bool writable;
};

// Mirrored in launch.py.
struct Launch {
  const Kernel* kernel;
  const u8* params;
  const Array* arrays;
  u64 seed;
  int params_bytes, array_count, capability, blocks, threads, shared_bytes, cluster;
};

// An instruction, as errors name it.
struct HwCall {
  const char* name;
  Site site;
};

// Asynchronous operations that are committed in groups and finish only when they are waited for.
template <class Operation>
struct Groups {
  std::vector<Operation> operations;
  std::vector<size_t> ends;  // The end of each committed group.

  void commit() { ends.push_back(operations.size()); }

  template <class Finish>
  void finish_all_but(size_t pending, Finish finish) {
    if (ends.size() <= pending) return;
    const size_t count = ends[ends.size() - pending - 1];
    for (size_t i = 0; i < count; ++i) finish(operations[i]);
    operations.erase(operations.begin(), operations.begin() + count);
    ends.erase(ends.begin(), ends.end() - pending);
    for (size_t& end : ends) end -= count;
  }
};

struct AsyncCopy {
  u32 to;
  const void* from;
  int bytes, size;  // Zeros follow the bytes, up to the size.
};

struct TensorMap;
struct Box {
  const TensorMap* map;
  int at[5];
  u32 shared;
  int tap[2];  // In im2col mode: across and down.
};

struct PendingWgmma {
  void* accum[warp_size];
  int n;
  Operand a, b;
  bool accumulate;
  const u32* a_registers[warp_size];
};

struct RemoteStore {
  u32 to;
  u8 bytes[cell_bytes];
};

struct Barrier {
  Block* block;
  u32 address;
  int arrivals, missing_arrivals, missing_bytes = 0, phase = 0;
  bool fenced = false;
  std::vector<RemoteStore> stores;  // Those in flight that will signal it.
  std::vector<Thread*> waiting;
};

// Who is using 16 bytes of shared memory.
struct Cell {
  const char* async_writer = nullptr;  // The instruction that has yet to fill it.
  const char* async_reader = nullptr;  // The last of `async_readers` that have yet to read it.
  int async_readers = 0;
  int async_words = 0;  // A mask of the words that cp.async has yet to fill.
  int fences = 0;       // How many proxy fences `writer` had made when it wrote.
  const Thread* writer = nullptr;
};

// A CTA or cluster barrier. Threads that have exited are not waited for.
struct Meeting {
  size_t running = 0;
  std::vector<Thread*> waiting;
};

struct Thread {
  int index = 0;
  Warp* warp = nullptr;
  Block* block = nullptr;
  jmp_buf* resume = nullptr;  // Where it resumes; `paused` once it has started.
  jmp_buf paused;
  HwCall hw_call = {};
  void* operands = nullptr;  // Its operands for a warp-wide instruction.
  const Barrier* awaited = nullptr;
  int proxy_fences = 0;
  bool may_touch_global = false, exited = false;
  Groups<AsyncCopy> copies;
  Groups<Box> stores;
};

struct Warp {
  Thread* lanes = nullptr;
  u32 present = 0, ready = 0, met = 0;  // Masks of lanes.
  bool scheduled = false;
  int registers = 0;  // For each thread.
  Groups<PendingWgmma> wgmmas;
  u64 wgmma_history = 0;  // A hash of the wgmmas it has issued.
};

struct Block {
  int index = 0, rank = 0;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Cell> cells;
  std::vector<u8> storage;
  u8* shared = nullptr;  // Aligned, in `storage`.
  std::list<Barrier> barriers;
  Meeting meeting;
  int spare_registers = 0;
  std::vector<Thread*> short_of_registers;
  std::vector<const void*> acquired_maps;
};

// Asynchronous work. It completes only when no thread can run and one waits for it.
struct Event {
  enum Kind { remote_arrival, async_write, end_of_wait } kind;
  Thread* issuer;
  HwCall hw_call;
  Barrier* barrier;  // The one that it signals, if any.
  std::function<void()> land;
};

inline Launch launch;
inline std::vector<Block> cluster;
inline Meeting cluster_meeting;
inline std::vector<Event> events;
inline Thread* self;  // The thread that is running.

// errors.cpp
[[gnu::format(printf, 1, 2)]] std::string format(const char* text, ...);
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* text, ...);
[[noreturn]] void fail_in_deadlock();
std::string describe(const HwCall&);
void require_hopper(const char* instruction, Site);

// scheduler.cpp
void wake(std::vector<Thread*>& threads);
void wake(Warp&);
void suspend();
void yield_to(std::vector<Thread*>& threads);
void land_remote_arrivals();
bool last_of_warp(void* operands);

// threads.cpp
void exit_thread();

// memory.cpp
void check_may_touch_global();
u32 shared_offset(u32 address, int bytes, int alignment);
void begin_async_read(u32 offset);
void begin_async_write(Block&, u32 offset);
Cell& finish_copy(const AsyncCopy&);

// mbarrier.cpp
Barrier& barrier_for_async(u32 address, int rank);
void count_bytes(Barrier&, int bytes);

// A warp-wide instruction: every lane supplies its operands, and `act` runs once, with `operands_of(lane)`.
template <class Act>
void as_warp(void* operands, Act act) {
  if (last_of_warp(operands)) {
    act();
    wake(*self->warp);
  }
  suspend();
}
template <class Operands>
Operands& operands_of(int lane) {
  return *static_cast<Operands*>(self->warp->lanes[lane].operands);
}

// XORs the index of the 128-byte line into that of the 16-byte cell. Rows of 16 bytes are not swizzled.
inline u32 swizzled(u32 address, u32 row_bytes) {
  return address ^ (address >> 3 & (row_bytes - cell_bytes));
}

}  // namespace fl_emulator
