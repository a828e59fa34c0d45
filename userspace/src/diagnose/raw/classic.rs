//! Reads raw samples ([`Trace`]s) from the kernel module's classic (sysprof 1.x) mmap ring, by
//! following its `head` index.

use std::sync::atomic::{Ordering, fence};

use anyhow::{Context, Result, ensure};

use super::{AREA_BYTES, Trace};
use crate::sys::device::{Device, Mapping};

pub struct ClassicReader {
    ring: Mapping,
    current: usize,
}

impl ClassicReader {
    pub fn new(device: &Device) -> Result<Self> {
        let ring = device
            .map(0, AREA_BYTES)
            .context("cannot mmap the sample ring")?;
        Ok(Self { ring, current: 0 })
    }

    pub fn head(&self) -> Result<usize> {
        let head = self.ring.words()[0].load(Ordering::Relaxed) as u32;
        fence(Ordering::Acquire);
        ensure!(head < 256, "`head` is {head}");
        Ok(head as usize)
    }

    pub fn slot(&self, slot: usize) -> Result<Trace> {
        Trace::in_slot(self.ring.words(), slot)
    }

    pub fn drain(&mut self) -> Result<Vec<Trace>> {
        let (head, mut traces) = (self.head()?, Vec::new());
        while self.current != head {
            traces.push(self.slot(self.current)?);
            self.current = (self.current + 1) % 256;
        }
        Ok(traces)
    }
}
