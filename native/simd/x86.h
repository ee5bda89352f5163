// The x86 intrinsics: the CPU's own, or SIMDe's portable ones, so that tests can run the kernels
// of an instruction set that this CPU lacks.
#pragma once

#ifndef DUNNOCK_EMULATED

// GCC 12 warns of its own headers' deliberately undefined vectors.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#else

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/f16c.h>

// SIMDe 0.7 has the float16 conversions only at 256 bits.
namespace dunnock::DUNNOCK_ISA {

template <class Whole, class Part, class Source, class Convert>
inline Whole convert_by_halves(Source source, Convert convert) {
  Part parts[2];
  __builtin_memcpy(parts, &source, sizeof source);
  const decltype(convert(parts[0])) converted[2] = {convert(parts[0]), convert(parts[1])};
  Whole whole;
  __builtin_memcpy(&whole, converted, sizeof whole);
  return whole;
}

}  // namespace dunnock::DUNNOCK_ISA

#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(halves) \
  convert_by_halves<__m512, __m128i>(halves, [](__m128i part) { return _mm256_cvtph_ps(part); })
#endif
#ifndef _mm512_cvtps_ph
#define _mm512_cvtps_ph(values, rounding)    \
  convert_by_halves<__m256i, __m256>(values, \
                                     [](__m256 part) { return _mm256_cvtps_ph(part, rounding); })
#endif
#ifndef _MM_FROUND_TO_NEAREST_INT
#define _MM_FROUND_TO_NEAREST_INT SIMDE_MM_FROUND_TO_NEAREST_INT
#endif

#endif
