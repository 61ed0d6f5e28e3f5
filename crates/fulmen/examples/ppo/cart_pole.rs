//! The cart-pole of Barto, Sutton and Anderson (1983), with Gym's constants.

use fulmen::HostRng;
use fulmen::rand::RngExt;

/// The cart's position and speed, and the pole's angle and angular speed.
pub(crate) type State = [f32; 4];

const GRAVITY: f32 = 9.8;
const POLE_MASS: f32 = 0.1;
const MASS: f32 = 1.0 + POLE_MASS;
const HALF_LENGTH: f32 = 0.5;
const FORCE: f32 = 10.0;
const SECONDS: f32 = 0.02;

pub(crate) fn start(rng: &mut HostRng) -> State {
    [(); 4].map(|()| rng.random_range(-0.05..0.05))
}

/// The state after a push to the right or the left, unless the pole has fallen or the cart has left the track.
pub(crate) fn push([position, speed, angle, spin]: State, is_to_the_right: bool) -> Option<State> {
    let (sin, cos) = angle.sin_cos();
    let force = if is_to_the_right { FORCE } else { -FORCE };
    let thrust = (force + POLE_MASS * HALF_LENGTH * spin * spin * sin) / MASS;
    let turning = (GRAVITY * sin - cos * thrust) / (HALF_LENGTH * (4.0 / 3.0 - POLE_MASS * cos * cos / MASS));
    let acceleration = thrust - POLE_MASS * HALF_LENGTH * turning * cos / MASS;
    let next = [
        position + SECONDS * speed,
        speed + SECONDS * acceleration,
        angle + SECONDS * spin,
        spin + SECONDS * turning,
    ];
    (next[0].abs() <= 2.4 && next[2].abs() <= 12f32.to_radians()).then_some(next)
}
