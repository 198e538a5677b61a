"""The C functions that printed code may call. They are valid C99 and C++11."""

from collections.abc import Container
from typing import Final

FUNCTIONS: Final = {
    "dw_floordiv": """
static inline int64_t dw_floordiv(int64_t x, int64_t d) {
    return x / d - (x % d != 0 && (x < 0) != (d < 0));
}
""",
    "dw_mod": """
static inline int64_t dw_mod(int64_t x, int64_t d) {
    int64_t r = d == -1 ? 0 : x % d; /* INT64_MIN % -1 traps */
    return r != 0 && (r < 0) != (d < 0) ? r + d : r;
}
""",
    "dw_min": """
static inline int64_t dw_min(int64_t a, int64_t b) { return b < a ? b : a; }
""",
    "dw_max": """
static inline int64_t dw_max(int64_t a, int64_t b) { return b > a ? b : a; }
""",
    "dw_pow": """
static inline int64_t dw_pow(int64_t base, int64_t exponent) {
    uint64_t result = 1, square = (uint64_t)base;
    for (; exponent > 0; exponent /= 2, square *= square)
        if (exponent % 2) result *= square;
    return (int64_t)result;
}
""",
    "dw_fmin": """
static inline double dw_fmin(double a, double b) { return b < a ? b : a; }
""",
    "dw_fmax": """
static inline double dw_fmax(double a, double b) { return b > a ? b : a; }
""",
    "dw_fmod": """
static inline double dw_fmod(double x, double d) {
    double r = fmod(x, d);
    return r == 0 ? copysign(0.0, d) : (r < 0) != (d < 0) ? r + d : r;
}
""",
    "dw_ffloordiv": """
static inline double dw_ffloordiv(double x, double d) {
    double r = fmod(x, d), q = (x - r) / d - (r != 0 && (r < 0) != (d < 0));
    return q == 0 ? copysign(0.0, x / d) : floor(q) + (q - floor(q) > 0.5);
}
""",
    "dw_truediv": """
/* a / b, rounded once. */
static inline double dw_truediv(int64_t a, int64_t b) {
    uint64_t x = a < 0 ? 0 - (uint64_t)a : (uint64_t)a, y = b < 0 ? 0 - (uint64_t)b : (uint64_t)b;
    uint64_t q, r;
    int scale = 0;
    if ((x | y) >> 53 == 0 || x == 0 || y == 0) return (double)a / (double)b;
    for (q = x / y, r = x % y; q >> 62 == 0; scale--) {
        q *= 2, r *= 2;
        if (r >= y) q++, r -= y;
    }
    return ((a < 0) != (b < 0) ? -1 : 1) * ldexp((double)(q | (r != 0)), scale);
}
""",
    "dw_compare": """
/* A number with the sign of the exact a - b. */
static inline double dw_compare(int64_t a, double b) {
    if ((double)a != b) return (double)a - b;
    return b >= 9223372036854775808.0 ? -1.0 : (double)(a - (int64_t)b);
}
""",
}
_INCLUDES: Final = "#include <math.h>\n#include <stdint.h>\n"


def definitions(functions: dict[str, str], names: Container[str]) -> str:
    """The named functions. Each is defined once, however often the text is pasted."""
    return "".join(
        [
            f"#ifndef {name.upper()}\n#define {name.upper()}{text}#endif\n"
            for name, text in functions.items()
            if name in names
        ]
    )


def c_helpers(names: Container[str]) -> str:
    """The includes, and the named functions."""
    return _INCLUDES + definitions(FUNCTIONS, names)


C_HELPERS: Final = c_helpers(FUNCTIONS)
