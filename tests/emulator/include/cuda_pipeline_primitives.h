// Asynchronous copies to shared memory, at their worst: the destination turns to NaN as soon as a
// copy starts, and the data arrives only when the same thread waits for it.
#pragma once

#include <cstddef>

void __pipeline_memcpy_async(void* to, const void* from, std::size_t bytes);
void __pipeline_commit();
void __pipeline_wait_prior(std::size_t batches_left);
