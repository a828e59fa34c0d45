//! The interface of `/dev/sysprof-trace`.
#![no_std]
