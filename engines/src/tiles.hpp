// A large image at its own scale, as overlapping tiles. As in pidnet_deploy/runtime/tiles.py.
#pragma once

#include "pipeline.hpp"

namespace pidnet {

// The size of the tiles, where the user gives none.
Size tile_size(const Card& card);

// Returns a frame's logits, which are kept in `storage`.
Logits tiled_logits(Pipeline& pipeline, const Frame& frame, Size tile, Location where,
                    std::vector<float>& storage);

}  // namespace pidnet
