//! Tests the output files, the preview image and the camera.

use std::fs;
use std::io::Read;

use flate2::read::GzDecoder;

use super::support::{
    PLY_BYTES_PER_GAUSSIAN, REFERENCE_GAUSSIAN_COUNT, ReferenceCase, TOLERANCE, assert_all_close,
    assert_ply_matches_reference, create_cpu, get_fixture_path, open_model, parse_floats, serialize_splats,
};
use crate::component::Component;
use crate::networks::decoders::gaussians::build_gaussians;
use crate::networks::host::sigmoid;
use crate::{Camera, FileFormat, Gaussian, Splats};

/// Builds Gaussians from the reference implementation's raw decoder output.
fn build_reference_splats() -> Splats {
    let case = ReferenceCase::open("gaussians");
    let model = open_model();
    let cpu = create_cpu(true);
    let gaussians = build_gaussians(
        &model.create_loader(&cpu, Component::GaussianDecoder),
        &model.config.gaussian_decoder.args.representation,
        &case.read_tokens("mid.features"),
        &case.read_points("in.anchors"),
    );
    Splats { gaussians: gaussians.unwrap(), camera: None }
}

#[test]
fn positions_and_ply_file_match_reference() {
    let splats = build_reference_splats();
    let positions = Vec::from_iter(splats.gaussians.iter().flat_map(|gaussian| gaussian.position));
    assert_all_close(&positions, &ReferenceCase::open("gaussians").read_floats("out.xyz"), TOLERANCE);
    assert_ply_matches_reference(&splats, "gaussians");
}

#[test]
fn splat_file_matches_reference() {
    const RECORD_BYTES: usize = 32;
    /// A record starts with the position and the scale as floats. Its other fields are bytes.
    const FLOAT_BYTES: usize = 24;

    let actual = serialize_splats(&build_reference_splats(), FileFormat::Splat);
    let expected = fs::read(get_fixture_path("cases/gaussians.splat")).unwrap();
    assert_eq!(actual.len(), expected.len());

    for (actual, expected) in actual.chunks(RECORD_BYTES).zip(expected.chunks(RECORD_BYTES)) {
        let (actual_floats, actual_bytes) = actual.split_at(FLOAT_BYTES);
        let (expected_floats, expected_bytes) = expected.split_at(FLOAT_BYTES);
        assert_all_close(&parse_floats(actual_floats), &parse_floats(expected_floats), TOLERANCE);
        assert!(actual_bytes.iter().zip(expected_bytes).all(|(actual, expected)| actual.abs_diff(*expected) <= 1));
    }
}

/// Up is +y in SPZ and -y in PLY, so the two files differ by a rotation of 180 degrees about x.
#[test]
fn spz_file_matches_rotated_reference_ply() {
    const HEADER: &[u8] = b"NGSP\x02\0\0\0\0\x06\0\0\0\x0c\0\0";

    let mut spz = Vec::new();
    GzDecoder::new(&serialize_splats(&build_reference_splats(), FileFormat::Spz)[..]).read_to_end(&mut spz).unwrap();
    let (header, attributes) = spz.split_at(HEADER.len());
    assert_eq!(header, HEADER);
    assert_eq!(attributes.len(), 19 * REFERENCE_GAUSSIAN_COUNT);
    let (positions, attributes) = attributes.split_at(9 * REFERENCE_GAUSSIAN_COUNT);
    let (opacities, attributes) = attributes.split_at(REFERENCE_GAUSSIAN_COUNT);
    let (colors, attributes) = attributes.split_at(3 * REFERENCE_GAUSSIAN_COUNT);
    let (scales, rotations) = attributes.split_at(3 * REFERENCE_GAUSSIAN_COUNT);

    let dequantize_bytes = |bytes: &[u8], zero_point: f32, steps_per_unit: f32| {
        Vec::from_iter(bytes.iter().map(|&byte| (f32::from(byte) - zero_point) / steps_per_unit))
    };
    let decode_coordinate = |bytes: &[u8]| (i32::from_le_bytes([0, bytes[0], bytes[1], bytes[2]]) >> 8) as f32 / 4096.0;

    let ply = fs::read(get_fixture_path("cases/gaussians.ply")).unwrap();
    let ply_floats = parse_floats(&ply[ply.len() - REFERENCE_GAUSSIAN_COUNT * PLY_BYTES_PER_GAUSSIAN..]);
    for (index, row) in ply_floats.as_chunks::<17>().0.iter().enumerate() {
        let [x, y, z, _, _, _, red, green, blue, opacity_logit, log_scales @ .., rot_w, rot_x, rot_y, rot_z] = *row;

        let position = Vec::from_iter(positions[9 * index..][..9].chunks(3).map(decode_coordinate));
        assert_all_close(&position, &[x, -y, -z], 2e-4);

        let opacity = dequantize_bytes(&opacities[index..][..1], 0.0, 255.0);
        assert_all_close(&opacity, &[sigmoid(opacity_logit)], 0.002);

        let sh_dc = dequantize_bytes(&colors[3 * index..][..3], 127.5, 38.25);
        assert_all_close(&sh_dc, &[red, green, blue].map(|coefficient| coefficient.clamp(-3.333, 3.333)), 0.014);

        assert_all_close(&dequantize_bytes(&scales[3 * index..][..3], 160.0, 16.0), &log_scales, 0.032);

        let sign = -rot_x.signum();
        let rotation = dequantize_bytes(&rotations[3 * index..][..3], 127.5, 127.5);
        assert_all_close(&rotation, &[sign * rot_w, -sign * rot_z, sign * rot_y], 0.004);
    }
}

#[test]
fn preview_is_upright_and_not_mirrored() {
    const RED: [bool; 3] = [true, false, false];
    const GREEN: [bool; 3] = [false, true, false];
    const BLUE: [bool; 3] = [false, false, true];
    const BACKGROUND: [bool; 3] = [true; 3];

    let create_sphere =
        |position, sh_dc| Gaussian { position, scale: [0.03; 3], rotation: [0.0, 0.0, 0.0, 1.0], sh_dc, opacity: 1.0 };
    let gaussians = vec![
        create_sphere([0.0, 0.0, 0.325], [2.0, -2.0, -2.0]),
        create_sphere([0.0, 0.325, 0.0], [-2.0, 2.0, -2.0]),
        create_sphere([0.0, -0.325, 0.0], [-2.0, -2.0, 2.0]),
    ];
    let image = Splats { gaussians, camera: None }.render_preview();

    for (x, y, expected) in [
        (256, 128, RED),
        (384, 256, GREEN),
        (128, 256, BLUE),
        (256, 384, BACKGROUND),
        (768, 256, GREEN),
        (128, 768, GREEN),
        (768, 768, BLUE),
    ] {
        assert_eq!(image[(x, y)].0.map(|channel| channel > 127), expected, "pixel ({x}, {y})");
    }
}

#[test]
fn camera_is_decoded_from_prediction() {
    let Camera { yaw, pitch, distance, field_of_view } = Camera::from_prediction(&[2.0, 0.0, 2.0, 0.5, 2.0]);
    assert_eq!([yaw, pitch, field_of_view].map(|angle| angle.to_degrees().round()), [90.0, 45.0, 90.0]);
    assert_eq!(distance, 2.0);

    let degenerate = Camera::from_prediction(&[0.0, 0.0, 0.0, -1.0, 1.0]);
    assert_eq!(degenerate.distance.round(), 1000.0);
    assert_eq!(degenerate.pitch.to_degrees().round(), 90.0);
}
