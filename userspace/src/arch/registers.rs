//! A sample's user-mode registers, decoded from perf's `PERF_SAMPLE_REGS_USER` format.

use super::machine::Machine;
use super::register_layout::{GENERAL_REGISTERS, RegisterSet, register_value};

/// The registers that nearly every unwind step needs. Other registers' values are stored outside
/// this struct, to keep the pipeline's events small.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    /// The frame pointer.
    pub bp: u64,
    /// On x86, the CFA base in the dynamic linker's resolver. On arm64, the link register.
    pub bx: u64,
    pub machine: Machine,
    /// The set of registers stored outside this struct. It may include the four above.
    pub others: RegisterSet,
}

impl Registers {
    /// Marks an unknown value. It is not a valid stack address, so unwinding from it fails.
    pub const UNKNOWN: u64 = u64::MAX;

    /// Decodes perf's register `values` for `mask`. Also returns the values of `others`.
    #[inline]
    pub fn from_perf(machine: Machine, mask: u64, values: &[u64]) -> Option<(Self, &[u64])> {
        // Higher bits are vector registers and arm64's `pc`, whose values come last.
        let others = RegisterSet(mask as u32);
        let [bx, bp, sp, ip] = match *values {
            // Fast path: sysprof and `perf record` both sample the first nine x86 registers.
            [_, bx, _, _, _, _, bp, sp, ip, ..]
                if mask & 0x1ff == 0x1ff && machine != Machine::Arm64 =>
            {
                [bx, bp, sp, ip]
            }
            _ => {
                let (value, bits) = (
                    |bit| register_value(mask, bit, values),
                    &machine.layout().perf,
                );
                let bx = value(bits.bx).unwrap_or(Self::UNKNOWN);
                [bx, value(bits.bp)?, value(bits.sp)?, value(bits.ip)?]
            }
        };
        let registers = Self {
            ip,
            sp,
            bp,
            bx,
            machine,
            others,
        };
        Some((registers, values.get(..others.count())?))
    }

    /// Returns the general registers by DWARF number, given the `values` of [`Self::others`].
    pub fn by_dwarf_number(&self, values: &[u64]) -> [u64; GENERAL_REGISTERS] {
        let mut all = [Self::UNKNOWN; GENERAL_REGISTERS];
        for (slot, &bit) in all.iter_mut().zip(self.machine.layout().perf_numbers) {
            *slot = register_value(self.others.0.into(), bit, values).unwrap_or(Self::UNKNOWN);
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_architecture_has_its_own_register_order() {
        let values: Vec<u64> = (100..134).collect();
        let decode = |machine, mask| {
            let (it, others) = Registers::from_perf(machine, mask, &values)?;
            Some(([it.ip, it.sp, it.bp, it.bx], others.len()))
        };
        let x86 = decode(Machine::X86_64, 0xff_01ff);
        assert_eq!(x86, Some(([108, 107, 106, 101], 17)));
        // With SVE, `perf record` also samples the vector length.
        let arm = decode(Machine::Arm64, 0x1_ffff_ffff | 1 << 46);
        assert_eq!(arm, Some(([132, 131, 129, 130], 32)));
        // With `--call-graph fp` it samples only the link register.
        assert_eq!(decode(Machine::Arm64, 1 << 30), None);
    }
}
