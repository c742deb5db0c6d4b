// Written by scripts/fit_polynomials.py. Highest power first.
//   kExpm1: expm1(r) = r (1 + r P(r)) for |r| <= ln(2) / 2
//   kShortExpm1: the same for |r| <= ln(2) / 16, in float
//   kTanh:  tanh(r) = r (1 + r^2 P(r^2)) for |r| <= ln(2) / 4
//   kTailAbove, kTailBelow: Phi(-a) = exp(-a^2 / 2) P(a) / Q(a) for a >= 0, until that underflows
#pragma once

namespace fused_residual {

// 2^f - (1 + f) in units of a float's last place, for f = 0, 1/16, 2/16 and so on.
inline constexpr int kPowerBends[] = {0,       -152893, -289342, -408621, -509968, -592590, -655657, -698305,
                                      -719629, -718684, -694486, -646004, -572163, -471841, -343865, -187011};

template <class Scalar>
struct Polynomials;

template <>
struct Polynomials<float> {
  static constexpr float kExpm1[] = {1.392617612e-03f, 8.363173075e-03f, 4.166655466e-02f, 1.666657703e-01f,
                                     5.000000000e-01f};
  static constexpr float kShortExpm1[] = {1.666744867e-01f, 5.000391006e-01f};
  static constexpr float kTanh[] = {-5.299651944e-02f, 1.333224334e-01f, -3.333333152e-01f};
  static constexpr float kTailAbove[] = {3.988167380e-01f, 2.991707151e+00f, 9.445930880e+00f, 1.378348382e+01f};
  static constexpr float kTailBelow[] = {1.000000000e+00f, 7.488548772e+00f, 2.482407863e+01f, 4.088702201e+01f,
                                         2.756696915e+01f};
};

template <>
struct Polynomials<double> {
  static constexpr double kExpm1[] = {2.09146793765839349e-09, 2.51052063739570109e-08, 2.75572736613486373e-07,
                                      2.75572554257464351e-06, 2.48015873255333634e-05, 1.98412698748004929e-04,
                                      1.38888888888837525e-03, 8.33333333332614105e-03, 4.16666666666666713e-02,
                                      1.66666666666666713e-01, 5.00000000000000000e-01};
  static constexpr double kTanh[] = {-1.39539458101927316e-03, 3.58965349965457200e-03,  -8.86318507084889705e-03,
                                     2.18694880070170669e-02,  -5.39682539656091351e-02, 1.33333333333328363e-01,
                                     -3.33333333333333315e-01};
  static constexpr double kTailAbove[] = {3.98942280501865476e-01, 9.58967512264908173e+00, 1.11341042174925803e+02,
                                          8.04957424918601305e+02, 3.93984291498650782e+03, 1.33543697695060873e+04,
                                          3.07386668699527836e+04, 4.44297896123171304e+04, 3.17735361362772419e+04};
  static constexpr double kTailBelow[] = {1.00000000000000000e+00, 2.40377508460194704e+01, 2.80090601756783542e+02,
                                          2.04176690168739106e+03, 1.01528092394644682e+04, 3.54441541504300403e+04,
                                          8.63770559287027718e+04, 1.41058806631117186e+05, 1.39562807075131423e+05,
                                          6.35470722725544765e+04};
};

}  // namespace fused_residual
