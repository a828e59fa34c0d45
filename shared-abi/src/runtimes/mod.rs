// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A frame walker for each interpreter. Both backends run the same walker: it is safe and bounded,
//! and is given struct offsets and a function that reads the process's memory.

pub mod python;
