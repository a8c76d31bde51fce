// The loops that convert arrays in one pass. Types are numbered as ElementType in convert.pxd.
#pragma once

#include "kernels/avx2.h"
#include "kernels/float8.h"

namespace kernels {

using CastLoop = void (*)(char* target, const char* source, size_t count);

template <class Target, class Source>
KERNEL_INLINE void cast_each(char* __restrict target, const char* __restrict source, size_t count) {
    for (size_t i = 0; i < count; i++) {
        store(target + i * sizeof(Target), cast<Target>(load<Source>(source + i * sizeof(Source))));
    }
}

// At -O2 the compiler vectorises only loops of a known length.
template <class Target, class Source>
KERNEL_INLINE void cast_groups(char* __restrict target, const char* __restrict source, size_t count) {
    constexpr size_t group = 32;
    for (; count >= group;
         count -= group, target += group * sizeof(Target), source += group * sizeof(Source)) {
        cast_each<Target, Source>(target, source, group);
    }
    cast_each<Target, Source>(target, source, count);
}

template <class Target, class Source>
void cast_portable(char* __restrict target, const char* __restrict source, size_t count) {
    if constexpr (is_complex<Target> || is_complex<Source>) cast_each<Target, Source>(target, source, count);
    else cast_groups<Target, Source>(target, source, count);
}

#ifdef __x86_64__
namespace avx2 {

template <class Target, class Source>
KERNEL_AVX2 void cast_compiled(char* __restrict target, const char* __restrict source, size_t count) {
    cast_groups<Target, Source>(target, source, count);
}

template <class Target, class Source>
KERNEL_AVX2 void cast_floats(char* target, const char* source, size_t count) {
#pragma GCC unroll 2
    for (; count >= 8; count -= 8, target += 8 * sizeof(Target), source += 8 * sizeof(Source)) {
        store_floats<Target, false>(target, load_floats<Source>(source));
    }
    cast_each<Target, Source>(target, source, count);
}

}  // namespace avx2
#endif

template <class Target, class Source>
CastLoop fastest_loop() {
#ifdef __x86_64__
    using avx2::is_one_of;
    if constexpr (is_one_of<Target, float, Float16, BFloat16> &&
                  is_one_of<Source, uint8_t, int8_t, uint16_t, int16_t, Float16, BFloat16, float>) {
        if (use_avx2) return avx2::cast_floats<Target, Source>;
    } else if constexpr (is_one_of<Target, int32_t, int64_t, float, double> &&
                         is_one_of<Source, uint8_t, uint16_t, int32_t, int64_t, float, double>) {
        if (use_avx2) return avx2::cast_compiled<Target, Source>;
    }
#endif
    return cast_portable<Target, Source>;
}

// A narrow float is converted to and from float32 only, except that NumPy widens float16 itself.
template <class Target, class Source>
CastLoop loop_if_direct() {
    using std::is_same_v;
    constexpr bool narrow_target = is_same_v<Target, Float16> || is_same_v<Target, BFloat16>;
    constexpr bool direct = is_same_v<Target, Source> ? false
                            : narrow_target ? is_same_v<Source, float>
                                            : is_same_v<Target, float> || !is_same_v<Source, BFloat16>;
    if constexpr (direct) return fastest_loop<Target, Source>();
    else return nullptr;
}

template <class... Types>
struct WideTable {
    template <class Source>
    static CastLoop from(size_t target) {
        const CastLoop loops[] = {loop_if_direct<Types, Source>()...};
        return loops[target];
    }
    static CastLoop find(size_t target, size_t source) {
        CastLoop (*const rows[])(size_t) = {from<Types>...};
        return rows[source](target);
    }
};

template <class... Types>
struct Float8Table {
    static constexpr CastLoop to_floats[] = {Types::to_floats...};
    static constexpr CastLoop from_floats[] = {Types::from_floats...};
};

using Wide = WideTable<Bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
                       Float16, BFloat16, float, double, Complex<float>, Complex<double>>;
using Float8s = Float8Table<E3M4, E4M3, E4M3B11FNUZ, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0FNU>;

}  // namespace kernels
