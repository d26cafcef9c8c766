/* A client's blocks through its prefixes, its carrier offset and a Rapp amplifier with p = 2, and
   into the segments of overlap-save, in one pass. Signals are in polyphase form. */

#include <math.h>
#include <string.h>

#define FOR(i, n) for (long i = 0; i < (n); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define TIMES(a, b) {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}

typedef struct { float re, im; } Single;
typedef struct { double re, im; } Double;
typedef float Real __attribute__((vector_size(32), aligned(4), may_alias));
typedef int Bits __attribute__((vector_size(32)));
typedef struct { Real re, im; } Eight;

static Double raised(Double z, long exponent) {
    Double result = {1, 0};
    for (; exponent; exponent /= 2, z = (Double)TIMES(z, z))
        if (exponent % 2) result = (Double)TIMES(result, z);
    return result;
}

/* The lanes hold the samples in the order that is cheapest to shuffle, and `store` undoes it. */
#define PARTS(v, i) \
    {v[0][i], v[0][2 + i], v[1][i], v[1][2 + i], v[0][4 + i], v[0][6 + i], v[1][4 + i], v[1][6 + i]}
#define PAIRS(x, y, i) {x[i], y[i], x[1 + i], y[1 + i], x[4 + i], y[4 + i], x[5 + i], y[5 + i]}

static inline Eight load(const Single *from) {
    const Real *v = (const Real *)from;
    return (Eight){PARTS(v, 0), PARTS(v, 1)};
}

static inline void store(Single *to, Eight z) {
    ((Real *)to)[0] = (Real)PAIRS(z.re, z.im, 0), ((Real *)to)[1] = (Real)PAIRS(z.re, z.im, 2);
}

static inline Real root(Real x) {
    FOR(lane, 8) x[lane] = sqrtf(x[lane]);
    return x;
}

/* y = amplified x·phase·ramp. Adds the energy before and after, in units of the saturation.
   It reads ramp, and writes y, up to the next multiple of eight. */
static void amplify(long count, const Single *x, Single phase, const Single *ramp,
                    float inverse_level, Single *y, double *energy) {
    Real entered = {0}, left = {0};
    Single last[8] = {{0}};
    memcpy(last, x + count / 8 * 8, count % 8 * sizeof *x);
    for (long t = 0; t < count; t += 8) {
        Eight z = load(t + 8 <= count ? x + t : last), carrier = load(ramp + t);
        Real re = z.re * inverse_level, im = z.im * inverse_level, drive = re * re + im * im;
        Bits is_huge = drive > 1e9f; /* its square may overflow, and the 1 beside it is lost */
        Real loss = (Real)((is_huge & (Bits)drive) | (~is_huge & (Bits)root(1 + drive * drive)));
        Real power_gain = 1 / loss, gain = root(power_gain);
        entered += drive, left += drive * power_gain;
        carrier = (Eight)TIMES(carrier, phase);
        carrier.re *= gain, carrier.im *= gain;
        store(y + t, (Eight)TIMES(z, carrier));
    }
    FOR(lane, 8) energy[0] += entered[lane], energy[1] += left[lane];
}

/* x is [rows, phases, blocks, size], y [rows, phases, segments, width], and energy [rows, 2].
   A row's carrier turns by `turns` from one phase to the next. Segment s starts at the sample
   s·step − before of its phase. scratch holds a block and a whole phase, and 16 more. */
void transmit(long rows, long phases, long blocks, long size, long prefix, long extra, long period,
              long segments, long width, long step, long before, const Single *x,
              const Double *turns, const float *inverse_levels, Single *y, double *energy,
              Single *scratch) {
    Single *ramp = scratch, *stream = scratch + size + 8;
    FOR(row, rows) {
        Double turn = raised(turns[row], phases), carrier = {1, 0};
        FOR(t, size + 8) {
            ramp[t] = (Single){carrier.re, carrier.im};
            carrier = (Double)TIMES(carrier, turn);
        }

        FOR(phase, phases) {
            long length = 0;
            FOR(block, blocks) {
                /* A prefix may be longer than its block, which it then repeats. */
                long todo = size + prefix + (block % period ? 0 : extra);
                while (todo) {
                    long count = (todo - 1) % size + 1;
                    carrier = raised(turns[row], length * phases + phase);
                    amplify(count, x + size - count, (Single){carrier.re, carrier.im}, ramp,
                            inverse_levels[row], stream + length, energy + 2 * row);
                    length += count, todo -= count;
                }
                x += size;
            }
            FOR(segment, segments) {
                long start = segment * step - before;
                long first = MAX(start, 0), count = MIN(start + width, length) - first;
                if (count < width) memset(y, 0, width * sizeof *y);
                if (count > 0) memcpy(y + first - start, stream + first, count * sizeof *y);
                y += width;
            }
        }
    }
}
