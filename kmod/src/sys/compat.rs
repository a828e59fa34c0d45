// SPDX-License-Identifier: GPL-2.0

//! All that differs between the tested versions of Linux, in forms that compile on each.

use core::borrow::Borrow;

use kernel::bindings;
use kernel::prelude::*;

/// `EPROTO`, for which 7.2 has no constant.
pub(crate) fn eproto() -> Error {
    Error::from_errno(-(bindings::EPROTO as i32))
}

/// `EDQUOT`, for which 7.2 has no constant.
pub(crate) fn edquot() -> Error {
    Error::from_errno(-(bindings::EDQUOT as i32))
}

/// `EOPNOTSUPP`, for which not every version has a constant.
pub(crate) fn eopnotsupp() -> Error {
    Error::from_errno(-(bindings::EOPNOTSUPP as i32))
}

/// `ESTALE`, likewise.
#[cfg(sysprof_unwind)]
pub(crate) fn estale() -> Error {
    Error::from_errno(-(bindings::ESTALE as i32))
}

/// A module parameter's `value`, which is a reference in 7.2 and a copy in 7.3.
pub(crate) fn parameter(value: impl Borrow<u32>) -> u32 {
    *value.borrow()
}
