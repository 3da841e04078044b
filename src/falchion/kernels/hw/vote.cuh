// Warp votes.
#pragma once
#include "types.cuh"

namespace hw {

// Bit l is lane l's `vote`. The whole warp must call it.
FL_DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
FL_DEVICE int count_bits(u32 bits) { return __popc(bits); }

}  // namespace hw
