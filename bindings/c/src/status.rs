//! Status codes, and the guard that turns errors and panics into them.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use weirgate::ErrorKind;

/// What a call did. Later versions may add negative values.
pub type Status = i32;

/// The call succeeded, and any request is admitted.
pub const WEIRGATE_OK: Status = 0;
/// The request is denied, and nothing was charged.
pub const WEIRGATE_DENIED: Status = 1;
/// A pointer is null, text is not UTF-8, or an option is wrong.
pub const WEIRGATE_ERROR_ARGUMENT: Status = -1;
/// A limit or an algorithm's name cannot be read, or makes no sense.
pub const WEIRGATE_ERROR_LIMIT: Status = -2;
/// A limit is more than this limiter can hold.
pub const WEIRGATE_ERROR_RANGE: Status = -3;
/// A limit does not suit this limiter or its file.
pub const WEIRGATE_ERROR_MISMATCH: Status = -4;
/// The machine lacks the memory.
pub const WEIRGATE_ERROR_MEMORY: Status = -5;
/// The file cannot be used.
pub const WEIRGATE_ERROR_STORAGE: Status = -6;
/// A bug in the library.
pub const WEIRGATE_ERROR_INTERNAL: Status = -7;

pub(crate) struct Failure(Status, String);

impl Failure {
    #[cold]
    pub(crate) fn argument(name: &str, fault: &str) -> Self {
        Self(WEIRGATE_ERROR_ARGUMENT, format!("`{name}` {fault}"))
    }

    pub(crate) fn storage(why: String) -> Self {
        Self(WEIRGATE_ERROR_STORAGE, why)
    }

    #[cold]
    fn report(self) -> Status {
        let message = CString::new(self.1.replace('\0', " ")).unwrap_or_default();
        // It fails only while the thread is exiting.
        _ = LAST_ERROR.try_with(|last| last.replace(message));
        self.0
    }
}

impl From<weirgate::Error> for Failure {
    fn from(error: weirgate::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidLimit => WEIRGATE_ERROR_LIMIT,
            ErrorKind::OutOfRange => WEIRGATE_ERROR_RANGE,
            ErrorKind::Mismatch => WEIRGATE_ERROR_MISMATCH,
            ErrorKind::OutOfMemory => WEIRGATE_ERROR_MEMORY,
            ErrorKind::Storage => WEIRGATE_ERROR_STORAGE,
            _ => WEIRGATE_ERROR_ARGUMENT,
        };
        Self(status, error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The cause of this thread's last error, or empty text. It is valid until the thread's next error or its end.
#[unsafe(no_mangle)]
pub extern "C" fn weirgate_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<Status, Failure>) -> Status {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure(WEIRGATE_ERROR_INTERNAL, format!("weirgate panicked: {}", message.unwrap_or("no message"))))
    });
    result.unwrap_or_else(Failure::report)
}

#[inline(always)]
pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Result<T, Failure> {
    pointer.ok_or_else(|| Failure::argument(name, "is null"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("a\0b")), WEIRGATE_ERROR_INTERNAL);
        assert_eq!(LAST_ERROR.take().as_c_str(), c"weirgate panicked: a b");
    }
}
