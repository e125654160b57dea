//! The Gaussians of a reconstructed object, and the estimated camera.

use glam::Vec3;

/// The value of the degree-0 spherical harmonic, `1 / (2 sqrt(pi))`.
const SH_C0: f32 = 0.282_094_8;
/// A predicted camera direction that is no longer than this is replaced by +z.
const MIN_DIRECTION_LENGTH: f32 = 1e-6;
const MIN_INVERSE_DISTANCE: f32 = 0.001;

/// A reconstructed object. It lies roughly within 0.5 of the origin on each axis, and +z is up.
#[derive(Clone, Debug, PartialEq)]
pub struct Splats {
    /// The Gaussians, grouped by anchor.
    pub gaussians: Vec<Gaussian>,
    /// Idol's estimate of the photo's camera. It is `None` for TripoSplat, whose camera convention is unknown.
    pub camera: Option<Camera>,
}

/// One anisotropic 3D Gaussian.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gaussian {
    /// The mean.
    pub position: [f32; 3],
    /// The standard deviation along each principal axis.
    pub scale: [f32; 3],
    /// A unit quaternion, in the order x, y, z, w.
    pub rotation: [f32; 4],
    /// The RGB coefficients of the degree-0 spherical harmonic. [`Gaussian::color`] converts them to a color.
    pub sh_dc: [f32; 3],
    /// The opacity at the mean, from 0 to 1.
    pub opacity: f32,
}

impl Gaussian {
    /// The RGB color, nominally from 0 to 1.
    pub fn color(&self) -> [f32; 3] {
        self.sh_dc.map(|coefficient| 0.5 + SH_C0 * coefficient)
    }
}

/// A camera that looks at the origin. Angles are in radians.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Camera {
    /// The azimuth, measured from +y toward +x.
    pub yaw: f32,
    /// The elevation above the xy plane.
    pub pitch: f32,
    /// The distance from the origin.
    pub distance: f32,
    /// The vertical field of view.
    pub field_of_view: f32,
}

impl Camera {
    /// Decodes the denoiser's camera output: a direction, an inverse distance, and half the view's height at the origin.
    pub(crate) fn from_prediction(prediction: &[f32; 5]) -> Self {
        let [x, y, z, inverse_distance, half_height] = *prediction;
        let direction = Vec3::new(x, y, z);
        let direction = if direction.length() > MIN_DIRECTION_LENGTH { direction.normalize() } else { Vec3::Z };
        let distance = inverse_distance.max(MIN_INVERSE_DISTANCE).recip();
        Self {
            yaw: direction.x.atan2(direction.y),
            pitch: direction.z.clamp(-1.0, 1.0).asin(),
            distance,
            field_of_view: 2.0 * (half_height / distance).atan(),
        }
    }
}
