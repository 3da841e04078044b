// The runtime's entry points, which the emulated hw/ headers call. The runtime is a library that is compiled
// once, so kernels compile fast.
#pragma once

// The last parameter of an emulated instruction. It gives errors the caller's file and line.
#define FL_SITE fl_emulator::Site site = fl_emulator::Site::here()

namespace fl_emulator {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct Site {
  const char* file;
  int line;
  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

struct Kernel {
  void (*body)(const void* params);
  int threads, resident;
};

enum class Access { read, write };
enum class Element { f16, bf16, tf32, e4m3, e5m2, i8, u8, f64 };

struct Operand {
  u64 descriptor;
  Element element;
  bool mn_major;
  const u32* registers = nullptr;  // The thread's A fragment, if A is in registers and has no descriptor.
};

#pragma GCC visibility push(default)

// Fails unless the GPU has at least this compute capability.
void require(const char* instruction, int capability, Site);

// threads.cpp
int thread_index();
int block_index();
int block_count();
u64 shuffle(u64 bits, int from_lane, Site);
void sync_warp(FL_SITE);
void sync_block(FL_SITE);
void sync_cluster(FL_SITE);
bool elect_one(FL_SITE);
void await_earlier_kernels();
void release_registers(int per_thread, Site);
void claim_registers(int per_thread, Site);

// memory.cpp
u32 shared_base();
void* access_shared(u32 address, int bytes, int alignment, Access, Site);
void access_global(const void* address, int bytes, int alignment, Access, Site);
void prefetch_to_l2(const void* address, FL_SITE);
void copy_async(u32 to, const void* from, int bytes, FL_SITE);
void copy_word_async(u32 to, const void* from, int bytes, FL_SITE);
void commit_copies();
void wait_for_copies(int pending);
void load_matrices(u32 row_address, u32* words, bool transposed, Site);
void store_matrices(u32 row_address, const u32* words, bool transposed, Site);
void fence_async_proxy(FL_SITE);
void store_remote(u32 address, const u32* words, u32 barrier, int rank, Site);

// mbarrier.cpp
void barrier_init(u32 barrier, int arrivals, FL_SITE);
void fence_barrier_init(FL_SITE);
void barrier_arrive(u32 barrier, FL_SITE);
void barrier_arrive_at(u32 barrier, int rank, FL_SITE);
void barrier_arrive_expecting(u32 barrier, int bytes, FL_SITE);
void barrier_arrive_after_copies(u32 barrier, FL_SITE);
void barrier_wait(u32 barrier, int parity, FL_SITE);

// tma.cpp
void acquire_tensor_map(const void* map, FL_SITE);
void prefetch_tensor_map(const void* map, Site);
void tma_load(u32 to, const void* map, const int* at, int rank, u32 barrier, Site);
void tma_multicast(u32 to, const void* map, const int* at, int rank, u32 barrier, u32 ranks, Site);
void tma_load_im2col(u32 to, const void* map, const int* at, int across, int down, u32 barrier, Site);
void tma_multicast_im2col(u32 to, const void* map, const int* at, int across, int down, u32 barrier,
                          u32 ranks, Site);
void tma_prefetch(const void* map, const int* at, int rank, Site);
void tma_prefetch_im2col(const void* map, const int* at, int across, int down, Site);
void tma_store(const void* map, const int* at, int rank, u32 from, Site);
void tma_store_im2col(const void* map, const int* at, u32 from, Site);
void commit_tma_stores(FL_SITE);
void wait_for_tma_stores(int pending, Site);

// tensor_cores.cpp
void mma(void* d, const u32* a, const u32* b, Element a_element, Element b_element, Site);
void mma_turing(void* d, const u32* a, u32 b, Element a_element, Element b_element, Site);
void mma_volta(float* d, const u32* a, const u32* b, bool a_mn_major, bool b_mn_major, Site);
void wgmma(void* d, int n, const Operand& a, const Operand& b, bool accumulate, Site);
void wgmma_fence(FL_SITE);
void wgmma_commit(FL_SITE);
void wgmma_wait(int pending, Site);

// numeric.cpp
float widen(Element, u32 bits);
u32 narrow(Element, float value);

#pragma GCC visibility pop

}  // namespace fl_emulator
