//! Reports a user's configuration mistake.

/// Returns a [`fulmen_core::Error::Config`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err(fulmen_core::Error::Config(format!($($message)*)).into())
    };
}
pub(crate) use refuse;
