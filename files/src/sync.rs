//! Flushes a file or a folder as far as its file system can.

use std::fs::File;
use std::io;

use rustix::io::Errno;

/// How file systems say that they lack a kind of flush. None of these reports lost data.
const UNSUPPORTED: [Errno; 5] =
    [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOTTY, Errno::INVAL, Errno::NOSYS];

/// On macOS `sync_all` asks for F_FULLFSYNC, which network shares refuse though they have `fsync`.
/// Some file systems have neither, above all for folders.
pub(super) fn sync(file: &File) -> io::Result<()> {
    let fsync = || Ok(rustix::io::retry_on_intr(|| rustix::fs::fsync(file))?);
    or_if_unsupported(file.sync_all(), || or_if_unsupported(fsync(), || Ok(())))
}

fn or_if_unsupported(
    result: io::Result<()>,
    fallback: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    match result.as_ref().err().and_then(Errno::from_io_error) {
        Some(code) if UNSUPPORTED.contains(&code) => fallback(),
        _ => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_kind_of_flush_is_passed_over() {
        let outcome = |first: Errno, second: Result<(), Errno>| {
            or_if_unsupported(Err(first.into()), || Ok(second?))
                .map_err(|error| Errno::from_io_error(&error).unwrap())
        };
        for code in [Errno::NOTSUP, Errno::NOTTY, Errno::INVAL] {
            assert_eq!(outcome(code, Ok(())), Ok(()));
            assert_eq!(outcome(code, Err(Errno::IO)), Err(Errno::IO));
        }
        for code in [Errno::IO, Errno::NOSPC, Errno::DQUOT, Errno::ROFS] {
            assert_eq!(outcome(code, Ok(())), Err(code));
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_file_that_cannot_be_flushed_is_no_error() {
        let file = File::open("/dev/null").unwrap();
        assert!(file.sync_all().is_err());
        assert!(sync(&file).is_ok());
    }
}
