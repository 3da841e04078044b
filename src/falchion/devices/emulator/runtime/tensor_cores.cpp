// mma and wgmma. In both, a warp multiplies 16 rows by N columns over 32 bytes of K, with the same
// accumulator layout.
#include "runtime/numeric.cpp"

namespace fl_emulator {

constexpr int k_bytes = 32, warp_rows = 16, most_columns = 256;

// Operands widened to f32, as [k][row or column]. Even 8-bit integers sum exactly in f32 over 32 terms.
static float a_values[k_bytes][most_columns], b_values[k_bytes][most_columns];

static int size_of(Element element) {
  return element == Element::tf32 ? 4 : element == Element::f16 || element == Element::bf16 ? 2 : 1;
}

// Widens `bytes` of elements into every `stride`th float from `to`.
static void widen_run(Element element, const void* from, int bytes, float* to, int stride) {
  const auto run = [&](auto* items) {
    for (size_t i = 0; i < bytes / sizeof *items; ++i) to[i * stride] = widen_inline(element, items[i]);
  };
  if (size_of(element) == 1) run(static_cast<const u8*>(from));
  if (size_of(element) == 2) run(static_cast<const u16*>(from));
  if (size_of(element) == 4) run(static_cast<const u32*>(from));
}

static void multiply_into(void* const* accum, int n, Element element, bool accumulate) {
  using Four = float __attribute__((vector_size(16), aligned(4)));
  const bool integers = element == Element::i8 || element == Element::u8;
  const int depth = k_bytes / size_of(element);
  // One pass gives rows g and g + 8 of eight columns: four registers in each of four lanes.
  for (int group = 0; group < 8; ++group) {
    for (int column = 0; column < n; column += 8) {
      Four dots[2][2] = {};
      for (int k = 0; k < depth; ++k) {
        const Four* b = reinterpret_cast<const Four*>(&b_values[k][column]);
        dots[0][0] += a_values[k][group] * b[0];
        dots[0][1] += a_values[k][group] * b[1];
        dots[1][0] += a_values[k][group + 8] * b[0];
        dots[1][1] += a_values[k][group + 8] * b[1];
      }
      const float* flat = reinterpret_cast<const float*>(dots);
      for (int t = 0; t < 4; ++t) {
        const Four dot = {flat[2 * t], flat[2 * t + 1], flat[8 + 2 * t], flat[8 + 2 * t + 1]};
        u32* words = static_cast<u32*>(accum[4 * group + t]) + column / 2;
        if (integers) {
          for (int i = 0; i < 4; ++i) words[i] = (accumulate ? words[i] : 0) + int(dot[i]);
        } else {
          Four& floats = *reinterpret_cast<Four*>(words);
          floats = accumulate ? floats + dot : dot;
        }
      }
    }
  }
}

static void widen_a_fragment(Element element, const u32* words, int lane) {
  for (int i = 0; i < 4; ++i) {
    const int k = (4 * (lane % 4) + 16 * (i / 2)) / size_of(element);
    widen_run(element, words + i, 4, &a_values[k][lane / 4 + 8 * (i % 2)], most_columns);
  }
}

struct Fragments {
  void* d;
  const u32 *a, *b;
};

static void multiply_f64_fragments() {
  for (int lane = 0; lane < warp_size; ++lane) {
    double* d = static_cast<double*>(operands_of<Fragments>(lane).d);
    for (int i = 0; i < 4; ++i) {
      for (int k = 0; k < 4; ++k) {
        const auto* rows = reinterpret_cast<const double*>(operands_of<Fragments>(lane / 4 * 4 + k).a);
        const auto* column =
            reinterpret_cast<const double*>(operands_of<Fragments>((2 * (lane % 4) + i % 2) * 4 + k).b);
        d[i] = fma(rows[i / 2], *column, d[i]);
      }
    }
  }
}

void mma(void* d, const u32* a, const u32* b, Element a_element, Element b_element, Site site) {
  require("mma", 80, site);
  if (self->warp->present != ~0u) fail("needs a whole warp");
  Fragments mine = {d, a, b};
  as_warp(&mine, [&] {
    if (a_element == Element::f64) return multiply_f64_fragments();
    void* accum[warp_size];
    for (int lane = 0; lane < warp_size; ++lane) {
      const Fragments& given = operands_of<Fragments>(lane);
      const int group = lane / 4;
      const auto k = [&](int half) { return (4 * (lane % 4) + 16 * half) / size_of(a_element); };
      widen_a_fragment(a_element, given.a, lane);
      for (int j = 0; j < 2; ++j) widen_run(b_element, given.b + j, 4, &b_values[k(j)][group], most_columns);
      accum[lane] = given.d;
    }
    multiply_into(accum, 8, a_element, true);
  });
}

// 16 bytes of K. f16 has 16 rows, and 8-bit integers have 8.
void mma_turing(void* d, const u32* a, u32 b, Element a_element, Element b_element, Site site) {
  require("mma_turing", 75, site);
  if (self->warp->present != ~0u) fail("needs a whole warp");
  Fragments mine = {d, a, &b};
  as_warp(&mine, [&] {
    const int size = size_of(a_element), rows = 8 * size;
    for (int lane = 0; lane < warp_size; ++lane) {
      const Fragments& given = operands_of<Fragments>(lane);
      const int k = 4 * (lane % 4) / size;
      for (int row = lane / 4; row < rows; row += 8)
        widen_run(a_element, given.a + row / 8, 4, &a_values[k][row], most_columns);
      widen_run(b_element, given.b, 4, &b_values[k][lane / 4], most_columns);
    }
    for (int lane = 0; lane < warp_size; ++lane) {
      void* const sums = operands_of<Fragments>(lane).d;
      for (int i = 0; i < rows / 4; ++i) {
        float dot = 0;
        for (int k = 0; k < 16 / size; ++k)
          dot += a_values[k][lane / 4 + i / 2 * 8] * b_values[k][lane % 4 * 2 + i % 2];
        if (size == 1)
          static_cast<u32*>(sums)[i] += int(dot);
        else
          static_cast<float*>(sums)[i] += dot;
      }
    }
  });
}

// Four products of 8 x 8 x 4, one for each quad pair. They lie side by side in `a_values` and `b_values`.
void mma_volta(float* d, const u32* a, const u32* b, bool a_mn_major, bool b_mn_major, Site site) {
  require("mma_volta", 70, site);
  if (self->warp->present != ~0u) fail("needs a whole warp");
  Fragments mine = {d, a, b};
  as_warp(&mine, [&] {
    for (int lane = 0; lane < warp_size; ++lane) {
      const int first = lane / 4 % 4 * 8 + lane / 16 * 4, t = lane % 4;
      const auto widen = [&](const u32* words, bool mn_major, float (*values)[most_columns]) {
        float* const to = mn_major ? &values[t][first] : &values[0][first + t];
        widen_run(Element::f16, words, 8, to, mn_major ? 1 : most_columns);
      };
      widen(operands_of<Fragments>(lane).a, a_mn_major, a_values);
      widen(operands_of<Fragments>(lane).b, b_mn_major, b_values);
    }
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const int first = lane / 4 % 4 * 8;
        const int row = first + lane / 16 * 4 + (i & 2) + (lane & 1);
        const int column = first + (i & 5) + (lane & 2);
        float dot = 0;
        for (int k = 0; k < 4; ++k) dot += a_values[k][row] * b_values[k][column];
        static_cast<float*>(operands_of<Fragments>(lane).d)[i] += dot;
      }
    }
  });
}

// A matrix descriptor's fields.
struct Layout {
  u32 start, leading_bytes, stride_bytes, row_bytes;
  explicit Layout(u64 bits)
      : start((bits & 0x3FFF) << 4),
        leading_bytes((bits >> 16 & 0x3FFF) << 4),
        stride_bytes((bits >> 32 & 0x3FFF) << 4),
        row_bytes(256 >> (bits >> 62)) {}
};

static void check_descriptor(const Operand& operand, char name) {
  const Layout layout(operand.descriptor);
  if (operand.descriptor & 0x3FFFC000C000C000 || !(operand.descriptor >> 62))
    fail("%c's descriptor %#llx has no swizzle, a base offset or reserved bits", name, operand.descriptor);
  // Without a base offset, groups of eight rows must start where the swizzle's pattern does.
  const u32 pattern = 8 * layout.row_bytes, within_row = layout.start % pattern;
  if (within_row + (operand.mn_major ? cell_bytes : k_bytes) > layout.row_bytes)
    fail("misaligned: %c starts %u bytes into the %u-byte pattern of its swizzle", name, within_row, pattern);
}

// Calls `visit(shared offset, k, index along M or N)` for the first element of each cell of an operand.
template <class Visit>
static void for_each_cell(const Operand& operand, int first, int count, Visit visit) {
  const Layout layout(operand.descriptor);
  const u32 rank_bits = shared_base() & ~0x3FFFFu;
  const auto visit_at = [&](u32 row, u32 byte, int k, int index) {
    const u32 address = layout.start + row / 8 * layout.stride_bytes + row % 8 * layout.row_bytes + byte;
    visit(shared_offset(rank_bits | swizzled(address, layout.row_bytes), cell_bytes, cell_bytes), k, index);
  };
  if (operand.mn_major) {
    for (int i = 0; i < count; i += 8) {
      const u32 byte = 2 * (first + i),
                span = byte / layout.row_bytes * layout.leading_bytes + byte % layout.row_bytes;
      for (int k = 0; k < 16; ++k) visit_at(k, span, k, i);
    }
  } else {
    const int per_cell = cell_bytes / size_of(operand.element);
    for (int i = 0; i < count; ++i)
      for (int cell = 0; cell < 2; ++cell) visit_at(first + i, cell * cell_bytes, cell * per_cell, i);
  }
}

static int first_row() { return self->index / warp_size % 4 * warp_rows; }

static void read_operand(const Operand& operand, int first, int count, float (*values)[most_columns]) {
  Block& block = *self->block;
  for_each_cell(operand, first, count, [&](u32 offset, int k, int index) {
    widen_run(operand.element, block.shared + offset, cell_bytes, &values[k][index],
              operand.mn_major ? 1 : most_columns);
    --block.cells[offset / cell_bytes].async_readers;
  });
}

static void finish_wgmma(const PendingWgmma& issued) {
  // Registers are read as late as shared memory is, so that a write before the wait gives a wrong result.
  for (int lane = 0; issued.a.registers && lane < warp_size; ++lane)
    widen_a_fragment(issued.a.element, issued.a_registers[lane], lane);
  if (!issued.a.registers) read_operand(issued.a, first_row(), warp_rows, a_values);
  read_operand(issued.b, 0, issued.n, b_values);
  multiply_into(issued.accum, issued.n, issued.a.element, issued.accumulate);
}

void wgmma(void* d, int n, const Operand& a, const Operand& b, bool accumulate, Site site) {
  require_hopper("wgmma", site);
  if (self->index / 128 == launch.threads / 128) fail("needs a whole warpgroup");
  struct Issue {
    void* d;
    const u32* a;
    u64 hash;
  } mine = {d, a.registers, (a.descriptor * 1000003 + b.descriptor) * 1021 + 2 * n + accumulate};
  as_warp(&mine, [&] {
    PendingWgmma issued = {{}, n, a, b, accumulate};
    for (int lane = 0; lane < warp_size; ++lane) {
      if (operands_of<Issue>(lane).hash != mine.hash) fail("lane %d of its warp gives other operands", lane);
      issued.accum[lane] = operands_of<Issue>(lane).d;
      issued.a_registers[lane] = operands_of<Issue>(lane).a;
    }
    if (!a.registers) check_descriptor(a, 'A');
    check_descriptor(b, 'B');
    const auto claim = [](u32 offset, int, int) { begin_async_read(offset); };
    if (!a.registers) for_each_cell(a, first_row(), warp_rows, claim);
    for_each_cell(b, 0, n, claim);
    self->warp->wgmmas.operations.push_back(issued);
    self->warp->wgmma_history = self->warp->wgmma_history * 1000003 + mine.hash;
  });
}

void wgmma_fence(Site site) {
  require_hopper("wgmma_fence", site);
  as_warp(nullptr, [] {});
}

void wgmma_commit(Site site) {
  require_hopper("wgmma_commit", site);
  as_warp(nullptr, [] { self->warp->wgmmas.commit(); });
}

void wgmma_wait(int pending, Site site) {
  require_hopper("wgmma_wait", site);
  if (last_of_warp(nullptr)) {
    events.push_back({Event::end_of_wait, self, self->hw_call, nullptr, [pending] {
                        self->warp->wgmmas.finish_all_but(pending, finish_wgmma);
                        wake(*self->warp);
                      }});
  }
  suspend();
}

}  // namespace fl_emulator
