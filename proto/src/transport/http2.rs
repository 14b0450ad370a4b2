//! The HTTP/2 settings of both ends of a connection.

use std::time::Duration;

/// The default window and frame are far too small for tensors.
pub const WINDOW_BYTES: u32 = 32 << 20;
pub const FRAME_BYTES: u32 = 1 << 20;

/// A peer that vanishes without closing its connection is given up after these two together.
pub const PING_INTERVAL: Duration = Duration::from_secs(2);
pub const PING_TIMEOUT: Duration = Duration::from_secs(8);
