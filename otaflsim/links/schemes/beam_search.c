/* The search of beam_search.py in single precision, with one bin in each lane of a vector.

   The channels of a vector's bins stay in the cache for all the steps. No lane reads another, so a
   beam does not depend on what is searched with it. */

#include <stdint.h>

#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif

#define FOR(i, n) for (long i = 0; i < (n); i++)
#define ALL(x) ((Real){0} + (x))

typedef float Real __attribute__((vector_size(4 * LANES)));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));
typedef struct { Real re, im; } Complex;
typedef struct { Complex gain; Real floor, power; } Client;

static const float TINY = 1e-37f, HUGE = 1e37f;
const long vector_bytes = sizeof(Real);

static inline Real where(Bits mask, Real a, Real b) {
    return (Real)((mask & (Bits)a) | (~mask & (Bits)b));
}

static inline Real squared(Complex z) { return z.re * z.re + z.im * z.im; }

/* x^y for x >= 0, as 2^(y·log2 x). It is never below 2^-60, since denormals are slow. */
static inline Real raised(Real x, float y) {
    Bits octave = ((Bits)x - 0x3f3504f3) >> 23; /* leaves a mantissa between 1/√2 and √2 */
    Real mantissa = (Real)((Bits)x - octave * (1 << 23));
    Real s = (mantissa - 1) / (mantissa + 1), q = s * s;
    Real log = s * (2.8853901f + q * (0.9617967f + q * (0.5770780f + q * 0.4121986f)));
    Real t = y * (log + __builtin_convertvector(octave, Real));
    t = where(t > -60, t, ALL(-60));
    Bits whole = __builtin_convertvector(t + 64.5f, Bits) - 64;
    Real u = (t - __builtin_convertvector(whole, Real)) * 0.6931472f;
    Real high = 1.f / 6 + u * (1.f / 24 + u * (1.f / 120 + u * (1.f / 720)));
    return (1 + u * (1 + u * (0.5f + u * high))) * (Real)((whole + 127) << 23);
}

static void normalise(long antennas, Complex *f) {
    Real sum = ALL(TINY);
    FOR(a, antennas) sum += squared(f[a]);
    Real scale = raised(sum, -0.5f);
    FOR(a, antennas) f[a].re *= scale, f[a].im *= scale;
}

/* The sum of x[i]·y[i]. */
static inline Complex product(long count, const Complex *x, const Complex *y) {
    Real rr = {0}, ii = {0}, ri = {0}, ir = {0};
    FOR(i, count) {
        rr += x[i].re * y[i].re, ii += x[i].im * y[i].im;
        ri += x[i].re * y[i].im, ir += x[i].im * y[i].re;
    }
    return (Complex){rr - ii, ri + ir};
}

/* sum += conj(x)·weight. */
static inline void add_conjugate(long count, Complex *sum, const Complex *x, Complex weight) {
    FOR(i, count) {
        Complex z = x[i];
        sum[i].re = sum[i].re + z.re * weight.re + z.im * weight.im;
        sum[i].im = sum[i].im + z.re * weight.im - z.im * weight.re;
    }
}

/* channels is [batch, clients, antennas, bins, 2], and beams [batch, antennas, bins, 2]. scratch is
   aligned, and holds 2·clients·antennas + 4·clients + 8·antennas vectors. */
void search(long batch, long clients, long antennas, long bins, long steps, float blocked,
            float momentum, float sharpness, float annealing, const double *channels, double *beams,
            Complex *scratch) {
    Complex *f = scratch, *velocity = f + antennas, *best = velocity + antennas;
    Complex *uphill = best + antennas, *h = uphill + antennas, zero = {{0}, {0}};
    Client *each = (Client *)(h + clients * antennas);

    for (long first = 0; first < batch * bins; first += LANES) {
        long from[LANES], to[LANES];
        FOR(lane, LANES) { /* spare lanes repeat the last bin */
            long index = first + lane < batch * bins ? first + lane : batch * bins - 1;
            from[lane] = 2 * (index / bins * clients * antennas * bins + index % bins);
            to[lane] = 2 * (index / bins * antennas * bins + index % bins);
        }
        FOR(i, clients * antennas) FOR(lane, LANES) {
            const double *z = channels + from[lane] + 2 * i * bins;
            h[i].re[lane] = z[0], h[i].im[lane] = z[1];
        }

        FOR(a, antennas) f[a] = velocity[a] = best[a] = zero;
        FOR(n, clients) {
            Real power = {0};
            FOR(a, antennas) power += squared(h[n * antennas + a]);
            Bits is_heard = power > blocked;
            each[n].floor = where(is_heard, ALL(TINY), ALL(HUGE));
            Complex weight = {where(is_heard, 1 / power, zero.re), zero.im};
            add_conjugate(antennas, f, h + n * antennas, weight);
        }

        Real record = {0};
        FOR(step, steps) {
            normalise(antennas, f);
            Real weakest = ALL(HUGE);
            FOR(n, clients) {
                each[n].gain = product(antennas, h + n * antennas, f);
                each[n].power = squared(each[n].gain) + each[n].floor;
                weakest = where(each[n].power < weakest, each[n].power, weakest);
            }
            Bits is_record = weakest > record;
            record = where(is_record, weakest, record);
            FOR(a, antennas) {
                best[a].re = where(is_record, f[a].re, best[a].re);
                best[a].im = where(is_record, f[a].im, best[a].im);
                uphill[a] = zero;
            }

            float cooled = raised(ALL(annealing), (float)step / steps)[0];
            FOR(n, clients) {
                Real inverse = 1 / each[n].power;
                Real pull = raised(weakest * inverse, sharpness * cooled) * inverse;
                each[n].gain.re *= pull, each[n].gain.im *= pull;
            }
            FOR(n, clients) add_conjugate(antennas, uphill, h + n * antennas, each[n].gain);
            Complex radial = zero;
            FOR(a, antennas) add_conjugate(1, &radial, f + a, uphill[a]);
            FOR(a, antennas) {
                uphill[a].re -= f[a].re * radial.re - f[a].im * radial.im;
                uphill[a].im -= f[a].re * radial.im + f[a].im * radial.re;
            }
            normalise(antennas, uphill);
            FOR(a, antennas) {
                velocity[a].re = momentum * velocity[a].re + (1 - momentum) * uphill[a].re;
                velocity[a].im = momentum * velocity[a].im + (1 - momentum) * uphill[a].im;
                f[a].re += velocity[a].re * (1 / cooled), f[a].im += velocity[a].im * (1 / cooled);
            }
        }

        FOR(a, antennas) FOR(lane, LANES) {
            double *z = beams + to[lane] + 2 * a * bins;
            z[0] = best[a].re[lane], z[1] = best[a].im[lane];
        }
    }
}
