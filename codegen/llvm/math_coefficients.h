// Written by tools/fit_math.py. Do not edit.
#pragma once

#include <vector>

namespace gradplan::codegen::math {

/// One list for each type, exact in that type. A polynomial's list starts with its constant term.
struct Coefficients {
  std::vector<double> f32;
  std::vector<double> f64;
};

// NOLINTBEGIN(modernize-use-std-numbers): some values are close to a named constant.

/// log(2) as a sum of ever smaller parts.
inline const Coefficients kLn2{.f32 = {0x1.62e43p-1, -0x1.05c61p-29},
                               .f64 = {0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56}};

/// pi / 2 as a sum of ever smaller parts.
inline const Coefficients kHalfPi{
    .f32 = {0x1.921fb6p+0, -0x1.777a5cp-25, -0x1.ee59dap-50},
    .f64 = {0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110}};

/// The bits of 2 / pi from the point on, as integers of 28 bits and of 48.
inline const struct {
  std::vector<double> for_f32;
  std::vector<double> for_f64;
} kTwoOverPi{.for_f32 = {0xa2f9836, 0xe4e4415, 0x29fc275, 0x7d1f534, 0xddc0db6, 0x295993c, 0x439041f},
             .for_f64 = {0xa2f9836e4e44, 0x1529fc2757d1, 0xf534ddc0db62, 0x95993c439041, 0xfe5163abdebb,
                         0xc561b7246e3a, 0x424dd2e00649, 0x2eea09d1921c, 0xfe1deb1cb129, 0xa73ee88235f5,
                         0x2ebb4484e99c, 0x7026b45f7e41, 0x3991d6398353, 0x39f49c845f8b, 0xbdf9283b1ff8,
                         0x97ffde05980f, 0xef2f118b5a0a, 0x6d1f6d367ecf, 0x27cb09b74f46, 0x3f669e5fea2d,
                         0x7527bac7ebe5, 0xf17b3d0739f7, 0x8a5292ea6bfb, 0x5fb11f8d5d08, 0x56033046fc7b}};

/// 2 / 3 as a sum of ever smaller parts.
inline const Coefficients kTwoThirds{.f64 = {0x1.5555555555555p-1, 0x1.5555555555555p-55}};

/// exp(r) = 1 + r + r^2 P(r) for |r| <= log(2) / 2.
/// Error of the fit: 2^-28.2 and 2^-57.9.
inline const Coefficients kExp{
    .f32 = {0x1.fffffcp-2, 0x1.555492p-3, 0x1.5558aap-5, 0x1.123988p-7, 0x1.6a5414p-10},
    .f64 = {0x1.000000000000ap-1, 0x1.55555555555p-3, 0x1.55555555506a5p-5, 0x1.111111112638p-7,
            0x1.6c16c1847e86bp-10, 0x1.a01a01327d0fdp-13, 0x1.a01999468e803p-16, 0x1.71df13469154fp-19,
            0x1.28ae1606de556p-22, 0x1.ad9bdcdd100cdp-26}};

/// expm1(r) = r + r^2 P(r) for |r| <= log(2) / 2.
/// Error of the fit: 2^-30.5 and 2^-61.5.
inline const Coefficients kExpm1{
    .f32 = {0x1p-1, 0x1.555552p-3, 0x1.5554eep-5, 0x1.1115ecp-7, 0x1.6d45c2p-10, 0x1.9a183ep-13},
    .f64 = {0x1p-1, 0x1.5555555555559p-3, 0x1.555555555554dp-5, 0x1.111111110f654p-7, 0x1.6c16c16c1ab04p-10,
            0x1.a01a01b003fe9p-13, 0x1.a01a018e0bd25p-16, 0x1.71ddf80de5ac3p-19, 0x1.27e51342c928ap-22,
            0x1.af5f2f489dd2dp-26, 0x1.1f1a25e82a67dp-29}};

/// log(1 + f) = f + f^2 P(f) for sqrt(1/2) <= 1 + f <= sqrt(2).
/// Error of the fit: 2^-27.8 and 2^-59.0.
inline const Coefficients kLog{
    .f32 = {-0x1.fffff8p-2, 0x1.55555p-2, -0x1.000432p-2, 0x1.99a412p-3, -0x1.5425b6p-3, 0x1.226ee4p-3,
            -0x1.0f416cp-3, 0x1.085a7ep-3, -0x1.382be2p-4},
    .f64 = {-0x1p-1,
            0x1.5555555555572p-2,
            -0x1.ffffffffffebdp-3,
            0x1.9999999993f1p-3,
            -0x1.5555555566f84p-3,
            0x1.24924927b4f1ep-3,
            -0x1.fffffff6e5e42p-4,
            0x1.c71c700e0a24ap-4,
            -0x1.999999f7ee2bap-4,
            0x1.745d5bf2d12eap-4,
            -0x1.55558a65157abp-4,
            0x1.3b0d51c0fd888p-4,
            -0x1.2487eff1f0db3p-4,
            0x1.116a6b79243ccp-4,
            -0x1.00dd8aeeda11ap-4,
            0x1.dcaedce75962fp-5,
            -0x1.b3cd3d4e36e16p-5,
            0x1.baa7601ff869p-5,
            -0x1.0176d6a61b9a5p-4,
            0x1.d60ce0103c0abp-5,
            -0x1.923077191f2c8p-6}};

/// 2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2) for |s| <= 3 - sqrt(8).
/// Error of the fit: 2^-63.9.
inline const Coefficients kAtanh{.f64 = {0x1.9999999999996p-2, 0x1.2492492492f49p-2, 0x1.c71c71c597e44p-3,
                                         0x1.745d1828a2bebp-3, 0x1.3b1364f9d3ccfp-3, 0x1.1120680ff871dp-3,
                                         0x1.de3e850e2366ap-4, 0x1.eabd3b4274648p-4}};

/// erf(x) = x + x P(x^2) for |x| <= 1.
/// Error of the fit: 2^-29.3 and 2^-56.3.
inline const Coefficients kErf{
    .f32 = {0x1.06eba8p-3, -0x1.81273ep-2, 0x1.ce2cf2p-4, -0x1.b7f88cp-6, 0x1.54017p-8, -0x1.a3d7ecp-11,
            0x1.4916f2p-14},
    .f64 = {0x1.06eba8214db69p-3, -0x1.812746b0379fdp-2, 0x1.ce2f21a043613p-4, -0x1.b82ce312ab284p-6,
            0x1.565bcd12730b3p-8, -0x1.c02db49349e07p-11, 0x1.f9a3344463273p-14, -0x1.f4d3204346da7p-17,
            0x1.b9ed9605007c2p-20, -0x1.5f8f832a8d081p-23, 0x1.fc1a7cacfee98p-27, -0x1.455373746f75p-30,
            0x1.265a2cc9b23c4p-34}};

/// log(erfc(1 + t)) = P(t) for 0 <= t <= 3 (f32) or 5 (f64), where erf has rounded to 1.
/// Error of the fit: 2^-26.7 and 2^-54.5.
inline const Coefficients kLogErfc{
    .f32 = {-0x1.d97fcp+0, -0x1.51c99ep+1, -0x1.afaed6p-1, -0x1.53a0ap-5, 0x1.41f818p-7, -0x1.d2d2a8p-10,
            0x1.6d0f6p-13},
    .f64 = {-0x1.d97fbf27aa2a2p+0, -0x1.51c9b0006c1aep+1, -0x1.afabc11a30a9fp-1, -0x1.5477f0923d23p-5,
            0x1.48c9d23bbdfabp-7, -0x1.033f39a6a99c5p-9, 0x1.f1a7f4994d494p-13, 0x1.b9e7b72841653p-16,
            -0x1.c9be46101afbcp-16, 0x1.488201535502cp-17, -0x1.2e75d89d7d357p-19, 0x1.3d7b42f700daap-22,
            0x1.25519c2ce9238p-27, -0x1.e28a41b8af676p-27, 0x1.bd4827414020fp-29, -0x1.93e46ad0ac8adp-32,
            0x1.3664bf7a8cfddp-36}};

/// sin(r) = r + r^3 P(r^2) for |r| <= 0.79.
/// Error of the fit: 2^-27.8 and 2^-57.8.
inline const Coefficients kSin{.f32 = {-0x1.555544p-3, 0x1.1106d6p-7, -0x1.992462p-13},
                               .f64 = {-0x1.5555555555547p-3, 0x1.111111110f5c9p-7, -0x1.a01a019bbe991p-13,
                                       0x1.71de353166913p-19, -0x1.ae5e30038c00ap-26, 0x1.5d8372699a62dp-33}};

/// cos(r) = 1 + r^2 P(r^2) for |r| <= 0.79.
/// Error of the fit: 2^-32.9 and 2^-63.6.
inline const Coefficients kCos{
    .f32 = {-0x1p-1, 0x1.55554ap-5, -0x1.6c0c1ep-10, 0x1.99e334p-16},
    .f64 = {-0x1p-1, 0x1.5555555555549p-5, -0x1.6c16c16c14c2fp-10, 0x1.a01a019c34c9ep-16,
            -0x1.27e4f7b3d69e5p-22, 0x1.1ee9b398f41e8p-29, -0x1.8f9260122079ep-37}};

// NOLINTEND(modernize-use-std-numbers)

}  // namespace gradplan::codegen::math
