//! Tests the decoding and preprocessing of photos.

use std::fs;
use std::io::Cursor;
use std::path::PathBuf;

use image::RgbaImage;

use super::support::{ReferenceCase, get_fixture_path, open_input_photo};
use crate::Photo;
use crate::photo::decode::decode_contents;

/// JPEG decoders may differ by a few 8-bit levels.
const MAX_DECODER_DIFFERENCE: u8 = 3;
const JPEG_END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];

/// Lists the encoded photos. Pillow's decoding of each is in `NAME.expected.png`.
fn list_photo_fixtures() -> Vec<PathBuf> {
    let paths = fs::read_dir(get_fixture_path("photos")).unwrap().map(|entry| entry.unwrap().path());
    let photo_paths = Vec::from_iter(paths.filter(|path| !path.to_str().unwrap().ends_with(".expected.png")));
    assert_eq!(photo_paths.len(), 12);
    photo_paths
}

#[test]
fn preprocessing_is_byte_identical_to_reference() {
    let case = ReferenceCase::open("preprocess");
    let photo = open_input_photo();
    assert_eq!(**photo.pixels(), case.read_bytes("in.rgba"));

    let resized = photo.resize_shorter_side(64);
    assert_eq!(**resized.pixels(), case.read_bytes("mid.resized_rgba"));

    for margin in [1.2, 1.7] {
        let cropped = resized.clone().crop_to_subject(margin, 64).unwrap();
        let rgb = Vec::from_iter(cropped.pixels().pixels().flat_map(|pixel| &pixel.0[..3]).copied());
        assert_eq!(rgb, case.read_bytes(&format!("out.rgb_margin_{margin}")));
    }
}

#[test]
fn decoded_photos_match_pillow() {
    for path in list_photo_fixtures() {
        let photo = Photo::open(&path).unwrap();
        let expected = image::open(path.with_added_extension("expected.png")).unwrap().into_rgba8();
        assert_eq!(photo.pixels().dimensions(), expected.dimensions(), "{path:?}");

        let channels = photo.pixels().iter().zip(expected.iter());
        let max_difference = channels.map(|(actual, expected)| actual.abs_diff(*expected)).max();
        assert!(max_difference <= Some(MAX_DECODER_DIFFERENCE), "{path:?}: {max_difference:?}");
    }
}

#[test]
fn truncated_photo_is_rejected_or_decoded_completely() {
    for path in list_photo_fixtures() {
        let bytes = fs::read(&path).unwrap();
        let expected = Photo::open(&path).unwrap();
        for length in 0..bytes.len() {
            match decode_bytes(&bytes[..length]) {
                Ok(pixels) => assert!(&pixels == expected.pixels(), "{path:?} truncated to {length} bytes"),
                Err(error) => {
                    let message = error.to_string();
                    assert!(message.contains("truncated") || message.contains("not a JPEG"), "{message}");
                }
            }
        }
    }
}

fn list_jpeg_fixtures() -> Vec<Vec<u8>> {
    let files = list_photo_fixtures().into_iter().map(|path| fs::read(path).unwrap());
    let jpeg_files = Vec::from_iter(files.filter(|bytes| bytes.ends_with(&JPEG_END_OF_IMAGE)));
    assert_eq!(jpeg_files.len(), 6);
    jpeg_files
}

fn decode_bytes(bytes: &[u8]) -> lowbit_formats::Result<RgbaImage> {
    decode_contents("photo".as_ref(), Cursor::new(bytes))
}

#[test]
fn complete_jpeg_decodes_with_any_trailer() {
    for bytes in list_jpeg_fixtures() {
        let expected = decode_bytes(&bytes).unwrap();
        let scans = bytes.strip_suffix(&JPEG_END_OF_IMAGE).unwrap();
        for trailer in [&b""[..], b"\0\0SEFH metadata\0\0\0\0", b"\x01\xFF\xDA\xFF\xC4\x00", &bytes[..100]] {
            assert!(decode_bytes(&[scans, trailer].concat()).unwrap() == expected, "{trailer:?}");
            assert!(decode_bytes(&[&bytes, trailer].concat()).unwrap() == expected, "{trailer:?}");
        }
    }
}

#[test]
fn truncated_jpeg_with_an_end_marker_is_rejected_or_decoded_completely() {
    for (fixture_index, bytes) in list_jpeg_fixtures().iter().enumerate() {
        let expected = decode_bytes(bytes).unwrap();
        for length in JPEG_END_OF_IMAGE.len()..bytes.len() {
            match decode_bytes(&[&bytes[..length], &JPEG_END_OF_IMAGE].concat()) {
                Ok(pixels) => assert!(pixels == expected, "fixture {fixture_index} truncated to {length} bytes"),
                Err(error) => assert!(error.to_string().contains("truncated"), "{error}"),
            }
        }
    }
}

#[test]
fn blank_or_oversized_image_is_rejected() {
    let get_error = |width, height, bytes| Photo::from_rgba(width, height, bytes).err().unwrap().to_string();
    assert!(get_error(2, 1, vec![1, 2, 3, 0, 4, 5, 6, 0]).contains("fully transparent"));
    assert!(get_error(2, 2, vec![255; 16]).contains("one uniform color"));
    assert!(get_error(20_000, 20_000, Vec::new()).contains("250 megapixels"));
    assert!(get_error(17, 1, vec![0; 68]).contains("16 times"));
    assert!(get_error(0, 5, Vec::new()).contains("empty"));
    assert!(get_error(2, 2, vec![0; 17]).contains("17 bytes"));
}

#[test]
fn subject_that_erodes_to_at_most_one_pixel_is_rejected() {
    for subject_size in [1, 3] {
        let subject = 9..9 + subject_size;
        let image = RgbaImage::from_fn(64, 64, |x, y| {
            let alpha = if subject.contains(&x) && subject.contains(&y) { 255 } else { 0 };
            [9, 9, 9, alpha].into()
        });
        let error = Photo::from_rgba(64, 64, image.into_raw()).unwrap().crop_to_subject(1.2, 64).err().unwrap();
        assert!(error.to_string().contains("no subject"));
    }
}
