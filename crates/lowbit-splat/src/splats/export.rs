//! Writes Gaussians as PLY, SPLAT or SPZ files.

use std::f32::consts::FRAC_1_SQRT_2;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use glam::Vec4;
use lowbit_formats::{Error, Result};
use lowbit_storage::{FileKind, OutputPolicy};

use super::scene::{Gaussian, Splats};

const PLY_PROPERTIES: &str =
    "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3";
/// PLY stores the logit of the opacity, which is finite only if the opacity is strictly between 0 and 1.
const PLY_OPACITY_EPSILON: f32 = 1e-6;

/// A SPLAT record has the position and the scale as floats, and then the color and the rotation as bytes.
const SPLAT_RECORD_BYTES: usize = 32;
/// A bound on the error of a unit quaternion's norm, once its components are truncated to multiples of 1/128.
const SPLAT_NORM_TOLERANCE: f32 = 0.02;

const SPZ_MAGIC: [u8; 4] = *b"NGSP";
const SPZ_VERSION: u32 = 2;
/// A coordinate is a 24-bit fixed-point number with this many fraction bits.
const SPZ_FRACTION_BITS: u8 = 12;
const SPZ_COORDINATE_BYTES: usize = 3;
const SPZ_COLOR_SCALE: f32 = 0.15;

/// A file format for Gaussian splats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    /// The PLY layout that every splat tool reads: 68 bytes of floats per Gaussian. Up is -y.
    Ply,
    /// The format of web viewers: 32 bytes per Gaussian, sorted by decreasing opacity times volume. Up is -y.
    Splat,
    /// Niantic's format, version 2: 19 bytes per Gaussian, compressed with gzip. Up is +y.
    Spz,
}

impl FileFormat {
    /// Every format.
    pub const ALL: [Self; 3] = [Self::Ply, Self::Splat, Self::Spz];

    /// The file extension, without the dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Ply => "ply",
            Self::Splat => "splat",
            Self::Spz => "spz",
        }
    }

    /// Describes the existing files that an output in this format may replace.
    pub fn file_kind(self) -> FileKind {
        match self {
            Self::Ply => FileKind { description: "a PLY file of Gaussian splats", matches_prefix: is_gaussian_ply },
            Self::Splat => FileKind { description: "a SPLAT file", matches_prefix: is_splat },
            Self::Spz => FileKind { description: "an SPZ file", matches_prefix: is_spz },
        }
    }

    /// Returns the format that the extension of `path` names, ignoring ASCII case.
    pub fn from_path(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default();
        Self::ALL
            .into_iter()
            .find(|format| extension.eq_ignore_ascii_case(format.extension()))
            .ok_or_else(|| Error::file(path, "the extension must be .ply, .splat or .spz"))
    }
}

impl Splats {
    /// Writes the Gaussians to `path` atomically, in the format that its extension names. An existing file is replaced
    /// only if it has that format.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with_policy(path.as_ref(), &OutputPolicy::default())
    }

    /// Like [`Self::save`], but `policy` decides which existing file may be replaced.
    pub fn save_with_policy(&self, path: &Path, policy: &OutputPolicy) -> Result<()> {
        let format = FileFormat::from_path(path)?;
        policy.plan_file(path, format.file_kind())?.write(|file| self.write(format, file))
    }

    /// Writes a complete file in `format` to `writer`.
    pub fn write(&self, format: FileFormat, writer: impl Write) -> io::Result<()> {
        // The rotation maps +z to the format's up axis.
        let sign = if format == FileFormat::Spz { -1.0 } else { 1.0 };
        let gaussians = Vec::from_iter(self.gaussians.iter().map(|gaussian| rotate_about_x(gaussian, sign)));

        let mut writer = BufWriter::new(writer);
        match format {
            FileFormat::Ply => write_ply(&gaussians, &mut writer)?,
            FileFormat::Splat => write_splat(gaussians, &mut writer)?,
            FileFormat::Spz => write_spz(&gaussians, &mut writer)?,
        }
        writer.flush()
    }
}

/// A mesh or a point cloud is also a PLY file, but has no spherical harmonic coefficients.
fn is_gaussian_ply(prefix: &[u8]) -> bool {
    prefix.starts_with(b"ply") && String::from_utf8_lossy(prefix).contains(" f_dc_0")
}

/// The format has no header, so a file is recognized by the unit quaternion at the end of every record.
fn is_splat(prefix: &[u8]) -> bool {
    let (records, remainder) = prefix.as_chunks::<SPLAT_RECORD_BYTES>();
    let has_unit_rotation = |&[.., w, x, y, z]: &[u8; SPLAT_RECORD_BYTES]| {
        let rotation = Vec4::from_array([w, x, y, z].map(|byte| f32::from(byte) / 128.0 - 1.0));
        (rotation.length() - 1.0).abs() < SPLAT_NORM_TOLERANCE
    };
    !records.is_empty() && remainder.is_empty() && records.iter().all(has_unit_rotation)
}

fn is_spz(prefix: &[u8]) -> bool {
    let mut magic = [0; SPZ_MAGIC.len()];
    GzDecoder::new(prefix).read_exact(&mut magic).is_ok() && magic == SPZ_MAGIC
}

/// Rotates `gaussian` about the x axis by `sign` times 90 degrees. The resulting quaternion has a non-negative w.
fn rotate_about_x(gaussian: &Gaussian, sign: f32) -> Gaussian {
    let [x, y, z] = gaussian.position;
    let position = [x, -sign * z, sign * y];

    let [x, y, z, w] = gaussian.rotation;
    let scale = FRAC_1_SQRT_2.copysign(w - sign * x);
    let rotation = [x + sign * w, y - sign * z, z + sign * y, w - sign * x].map(|component| component * scale);

    Gaussian { position, rotation, ..*gaussian }
}

fn write_floats(groups: &[&[f32]], writer: &mut impl Write) -> io::Result<()> {
    groups.iter().copied().flatten().try_for_each(|value| writer.write_all(&value.to_le_bytes()))
}

fn write_ply(gaussians: &[Gaussian], writer: &mut impl Write) -> io::Result<()> {
    const NORMAL: [f32; 3] = [0.0; 3];

    writeln!(writer, "ply\nformat binary_little_endian 1.0\nelement vertex {}", gaussians.len())?;
    PLY_PROPERTIES.split(' ').try_for_each(|property| writeln!(writer, "property float {property}"))?;
    writeln!(writer, "end_header")?;

    for &Gaussian { position, scale, rotation: [x, y, z, w], sh_dc, opacity } in gaussians {
        let opacity = opacity.clamp(PLY_OPACITY_EPSILON, 1.0 - PLY_OPACITY_EPSILON);
        let opacity_logit = (opacity / (1.0 - opacity)).ln();
        write_floats(&[&position, &NORMAL, &sh_dc, &[opacity_logit], &scale.map(f32::ln), &[w, x, y, z]], writer)?;
    }
    Ok(())
}

fn write_splat(mut gaussians: Vec<Gaussian>, writer: &mut impl Write) -> io::Result<()> {
    let compute_importance = |gaussian: &Gaussian| gaussian.opacity * gaussian.scale.iter().product::<f32>();
    gaussians.sort_by(|left, right| compute_importance(right).total_cmp(&compute_importance(left)));

    for gaussian in gaussians {
        let [red, green, blue] = gaussian.color();
        let [x, y, z, w] = gaussian.rotation;
        write_floats(&[&gaussian.position, &gaussian.scale], writer)?;
        writer.write_all(&[red, green, blue, gaussian.opacity].map(|channel| (255.0 * channel) as u8))?;
        writer.write_all(&[w, x, y, z].map(|component| (128.0 * component + 128.0) as u8))?;
    }
    Ok(())
}

/// SPZ stores one attribute of all the Gaussians, then the next attribute.
fn write_spz(gaussians: &[Gaussian], writer: &mut impl Write) -> io::Result<()> {
    let mut bytes = SPZ_MAGIC.to_vec();
    bytes.extend(SPZ_VERSION.to_le_bytes());
    bytes.extend((gaussians.len() as u32).to_le_bytes());
    // The spherical harmonic degree, the fraction bits, the flags and a reserved byte.
    bytes.extend([0, SPZ_FRACTION_BITS, 0, 0]);

    for coordinate in gaussians.iter().flat_map(|gaussian| gaussian.position) {
        let fixed_point = (coordinate * (1 << SPZ_FRACTION_BITS) as f32).round() as i32;
        bytes.extend(&fixed_point.to_le_bytes()[..SPZ_COORDINATE_BYTES]);
    }

    let round_to_byte = |value: f32| value.round() as u8;
    bytes.extend(gaussians.iter().map(|gaussian| round_to_byte(255.0 * gaussian.opacity)));
    let coefficients = gaussians.iter().flat_map(|gaussian| gaussian.sh_dc);
    bytes.extend(coefficients.map(|coefficient| round_to_byte(255.0 * (SPZ_COLOR_SCALE * coefficient + 0.5))));
    let scales = gaussians.iter().flat_map(|gaussian| gaussian.scale);
    bytes.extend(scales.map(|scale| round_to_byte(16.0 * (scale.ln() + 10.0))));
    // A reader recovers w, which is non-negative, from the other three components.
    let rotations = gaussians.iter().flat_map(|gaussian| &gaussian.rotation[..3]);
    bytes.extend(rotations.map(|component| round_to_byte(127.5 * (component + 1.0))));

    let mut encoder = GzEncoder::new(writer, Compression::default());
    encoder.write_all(&bytes)?;
    encoder.try_finish()
}
