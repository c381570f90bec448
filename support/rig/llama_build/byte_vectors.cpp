// Unoptimised, the server makes several calls for each byte of a context checkpoint, which may have a billion.
// This is the same code, optimised. The program's own symbols take precedence over those of its libraries.
#include "common.h"

template class std::vector<uint8_t, common_no_init_allocator<uint8_t>>;
