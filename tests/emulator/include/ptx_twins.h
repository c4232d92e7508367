// The host's twins of the instructions in csrc/cuda/ptx.h, which describes them.
#pragma once

namespace fredholm::cuda::ptx {

void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1);
template <Precision kFormat>
void mma(float (&c)[4], const Word (&a)[4], Word b0, Word b1);

void load_matrices(Word (&to)[4], const Word* row);
void load_transposes(Word (&to)[4], const Word* row);
void store_matrices(Word* to, const Word (&from)[4]);
Word transpose(Word matrix);

template <Precision kFormat>
Word pack(float low, float high);
template <Precision kFormat>
float unpack(Word word, int half);
template <Precision kFormat>
Word times(Word a, Word b);

float tanh(float x);
float positive_part(float x);

Quad<float> read_quad(const float* from);
void add_atomically(float* to, float value);
void add_atomically(float* to, const Quad<float>& quad);

}  // namespace fredholm::cuda::ptx
