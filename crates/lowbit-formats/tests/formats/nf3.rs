//! Tests both NF3 layouts against constants that were derived from the specification, independently of this crate.

use std::array::from_fn;

use lowbit_formats::format::nf3::{self, CodeOrder, Planes};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Arbitrary codes, as ASCII digits.
const SAMPLE_CODES: &[u8; 32] = b"31415126535017132304626433032715";
const SAMPLE_PACKED: [u8; 12] = [0x0B, 0xD3, 0xC8, 0x5D, 0x91, 0x67, 0x1A, 0x68, 0x99, 0x1B, 0xA6, 0xA7];
/// The codes 0 to 7, repeated four times.
const ASCENDING_PACKED: [u8; 12] = [0x88, 0xC6, 0xFA, 0x88, 0xC6, 0xFA, 0x88, 0xC6, 0xFA, 0x88, 0xC6, 0xFA];

#[test]
fn layout_837_is_a_little_endian_bit_stream() {
    let ascending_codes = from_fn(|index| index as u8 % 8);
    for (codes, packed) in
        [(ascending_codes, ASCENDING_PACKED), (SAMPLE_CODES.map(|digit| digit - b'0'), SAMPLE_PACKED)]
    {
        assert_eq!(nf3::pack_codes(&codes), packed);
        assert_eq!(nf3::unpack_codes(&packed), codes);
    }
}

#[test]
fn dequantized_weight_is_level_times_block_scale() {
    let levels = [-1.0, -0.6047, -0.3563, -0.1275, 0.1275, 0.3563, 0.6047, 1.0f32];
    let scales = [1.0, 1.0 / 512.0, 448.0];
    let mut weights = [0.0; 96];
    nf3::dequantize(&ASCENDING_PACKED.repeat(3), &[0x38, 0x01, 0x7E], &mut weights);
    assert_eq!(weights, from_fn(|index| levels[index % 8] * scales[index / 32]));
}

#[test]
fn planes_match_the_specification() {
    // This permutation is not its own inverse, so the test detects an order that is applied in reverse.
    let strided_order = CodeOrder::new(from_fn(|index| (5 * index as u8 + 3) % 32)).unwrap();
    for (packed, order, words) in [
        (ASCENDING_PACKED, CodeOrder::default(), [0xE4E4_E4E4, 0xE4E4_E4E4, 0xF0F0_F0F0]),
        (SAMPLE_PACKED, CodeOrder::default(), [0xDD1D_A547, 0x5ECF_2A0E, 0xA0D8_2594]),
        (SAMPLE_PACKED, strided_order, [0x7528_9835, 0x7B5F_B63C, 0x289D_3016]),
    ] {
        assert_eq!(Planes::from_837(&packed, &order), Planes(words));
        assert_eq!(Planes(words).to_837(&order), packed);
    }
}

#[test]
fn repacking_is_lossless_for_any_order() {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut permutation = from_fn(|index| index as u8);
    for _ in 0..1000 {
        permutation.shuffle(&mut rng);
        let order = CodeOrder::new(permutation).unwrap();
        let packed = rng.random();
        let planes = Planes(rng.random());
        assert_eq!(Planes::from_837(&packed, &order).to_837(&order), packed);
        assert_eq!(Planes::from_837(&planes.to_837(&order), &order), planes);
    }
}

#[test]
fn code_order_must_be_a_permutation() {
    assert_eq!(CodeOrder::new(from_fn(|index| index as u8 / 2)), None);
    assert_eq!(CodeOrder::new(from_fn(|index| index as u8 + 1)), None);
}
