//! FP8 E4M3, the type of block scales: a sign bit, 4 exponent bits and 3 mantissa bits, with no infinity.

/// The maximum finite value.
pub const MAX: f32 = 448.0;
/// The encoding of [`MAX`]. Every greater byte is NaN or negative.
pub const MAX_BYTE: u8 = 0x7E;

const SUBNORMAL_STEP: f32 = 1.0 / 512.0;
const MIN_NORMAL: f32 = 8.0 * SUBNORMAL_STEP;
/// The difference between the exponent biases of F32 and E4M3, shifted to E4M3's exponent field.
const BIAS_DIFFERENCE: u32 = (127 - 7) << 3;
/// The number of low mantissa bits of an F32 that E4M3 lacks.
const DROPPED_BITS: u32 = 23 - 3;

/// Converts an E4M3 byte to F32.
pub fn decode(byte: u8) -> f32 {
    let magnitude = match byte & 0x7F {
        0x7F => f32::NAN,
        subnormal @ 0..8 => f32::from(subnormal) * SUBNORMAL_STEP,
        normal => f32::from_bits((u32::from(normal) + BIAS_DIFFERENCE) << DROPPED_BITS),
    };
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}

/// Converts a non-negative F32 to E4M3, rounding to nearest with ties to even and saturating at [`MAX`].
#[inline]
pub fn encode(magnitude: f32) -> u8 {
    if magnitude < MIN_NORMAL {
        return (magnitude / SUBNORMAL_STEP).round_ties_even() as u8;
    }
    let bits = magnitude.min(MAX).to_bits();
    let rounded = bits + 0x7_FFFF + (bits >> DROPPED_BITS & 1);
    ((rounded >> DROPPED_BITS) - BIAS_DIFFERENCE) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_matches_the_definition() {
        for byte in 0..=MAX_BYTE {
            let exponent = i32::from(byte >> 3);
            let mantissa = f32::from(byte & 7);
            let expected =
                if exponent == 0 { mantissa * 2f32.powi(-9) } else { (1.0 + mantissa / 8.0) * 2f32.powi(exponent - 7) };
            assert_eq!(decode(byte), expected);
            assert_eq!(decode(byte | 0x80), -expected);
            assert_eq!(encode(expected), byte);
        }
        assert!(decode(0x7F).is_nan() && decode(0xFF).is_nan());
    }

    #[test]
    fn ties_round_to_even() {
        for byte in 0..MAX_BYTE {
            let midpoint = (decode(byte) + decode(byte + 1)) / 2.0;
            assert_eq!(encode(midpoint.next_down()), byte);
            assert_eq!(encode(midpoint), byte + byte % 2);
            assert_eq!(encode(midpoint.next_up()), byte + 1);
        }
    }

    #[test]
    fn large_values_saturate_instead_of_becoming_nan() {
        assert_eq!([448.0, 500.0, 1e9, f32::INFINITY].map(encode), [MAX_BYTE; 4]);
    }
}
