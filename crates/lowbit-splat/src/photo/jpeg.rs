//! Determines whether a JPEG file holds its whole image.
//!
//! The decoder fills in missing data without an error. The end-of-image marker does not show completeness either: some
//! cameras write a trailer in its place, and a truncated file may have had one appended. But a decoder stops reading
//! once it has the last block, so an image is complete exactly if further data after its last scan changes no pixel.

const MARKER_PREFIX: u8 = 0xFF;
const MARKER_BYTES: usize = 2;
const PROGRESSIVE_FRAME: u8 = 0xC2;
const FIRST_RESTART: u8 = 0xD0;
const LAST_RESTART: u8 = 0xD7;
const END_OF_IMAGE: u8 = 0xD9;
const START_OF_SCAN: u8 = 0xDA;
const COEFFICIENTS_PER_BLOCK: usize = 64;
/// Bytes that decode to nonzero coefficients under most Huffman tables, unlike the zeros that the decoder fills in.
const PADDING_PATTERN: [u8; 8] = [0x96, 0x5A, 0x35, 0xA9, 0x4D, 0x93, 0x6A, 0xB4];
const PADDING_REPEAT_COUNT: usize = 8;

/// The data of a JPEG file up to the end of the scan that completes the image.
pub struct JpegScans<'a>(&'a [u8]);

impl<'a> JpegScans<'a> {
    /// Returns `None` unless the scans of `file` cover every coefficient of every component at full precision.
    pub fn find(file: &'a [u8]) -> Option<Self> {
        let mut is_progressive = false;
        let mut missing_coefficient_count = 0;
        let mut offset = MARKER_BYTES;
        loop {
            offset = find_marker(file, offset);
            let &[_, marker, length_high, length_low] = file[offset..].first_chunk()?;
            // The length includes its own two bytes.
            let segment_end = offset + MARKER_BYTES + usize::from(u16::from_be_bytes([length_high, length_low]));
            let segment = file.get(offset + 2 * MARKER_BYTES..segment_end)?;
            offset = segment_end;

            match (marker, segment) {
                (END_OF_IMAGE, _) => return None,
                // A frame header starts with the sample precision, the height and the width.
                (0xC0..=0xC3, &[_, _, _, _, _, component_count, ..]) => {
                    is_progressive = marker == PROGRESSIVE_FRAME;
                    missing_coefficient_count = COEFFICIENTS_PER_BLOCK * usize::from(component_count);
                }
                (START_OF_SCAN, &[component_count, .., first_coefficient, last_coefficient, approximation]) => {
                    // The low nibble is the number of low-order bits that are left to later scans.
                    let completed_count = match (is_progressive, approximation & 0x0F) {
                        (false, _) => COEFFICIENTS_PER_BLOCK,
                        (true, 0) => (first_coefficient..=last_coefficient).len(),
                        (true, _) => 0,
                    };
                    missing_coefficient_count =
                        missing_coefficient_count.saturating_sub(completed_count * usize::from(component_count));
                    if missing_coefficient_count == 0 {
                        // A final 0xFF would form a marker with the data that is appended.
                        let last_offset =
                            file[..find_marker(file, offset)].iter().rposition(|&byte| byte != MARKER_PREFIX)?;
                        return Some(Self(&file[..=last_offset]));
                    }
                }
                _ => {}
            }
        }
    }

    /// Returns a file that ends after the last scan.
    pub fn to_file(&self) -> Vec<u8> {
        [self.0, &[MARKER_PREFIX, END_OF_IMAGE]].concat()
    }

    /// Returns a file whose last scan is extended. It has every restart marker, in case the decoder expects one next.
    pub fn to_padded_file(&self) -> Vec<u8> {
        let padding = PADDING_PATTERN.repeat(PADDING_REPEAT_COUNT);
        let mut file = [self.0, &padding].concat();
        for marker in FIRST_RESTART..=LAST_RESTART {
            file.extend([MARKER_PREFIX, marker].iter().chain(&padding));
        }
        file.extend([MARKER_PREFIX, END_OF_IMAGE]);
        file
    }
}

/// Returns the offset of the first marker from `start` on that ends a scan, or else the length of `file`.
fn find_marker(file: &[u8], start: usize) -> usize {
    // Within a scan, 0xFF is followed by a stuffed zero or a restart marker. Repeated 0xFF bytes are fill.
    let is_marker = |&[prefix, code]: &[u8; MARKER_BYTES]| {
        prefix == MARKER_PREFIX && !matches!(code, 0 | FIRST_RESTART..=LAST_RESTART | MARKER_PREFIX)
    };
    file[start..].array_windows().position(is_marker).map_or(file.len(), |position| start + position)
}
