//! Disassembles x86 code in AT&T syntax, like `objdump` and `perf annotate`.

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter, Mnemonic, OpKind};

use crate::arch::instruction_set::Disassembled;

pub fn disassemble(bits: u32, code: &[u8], address: u64) -> Vec<Disassembled> {
    let mut formatter = GasFormatter::new();
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_first_operand_char_index(7);
    options.set_branch_leading_zeros(false);
    options.set_rip_relative_addresses(true);
    let decoder = Decoder::with_ip(bits, code, address, DecoderOptions::NONE);
    let decode = |instruction: iced_x86::Instruction| {
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        let is_direct = matches!(
            instruction.op0_kind(),
            OpKind::NearBranch32 | OpKind::NearBranch64
        );
        let is_branch = matches!(instruction.mnemonic(), Mnemonic::Call | Mnemonic::Jmp);
        let is_through_got = is_branch && instruction.is_ip_rel_memory_operand();
        Disassembled {
            address: instruction.ip(),
            text,
            target: is_direct.then(|| instruction.near_branch_target()),
            got_entry: is_through_got.then(|| instruction.ip_rel_memory_address()),
        }
    };
    decoder.into_iter().map(decode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disassembly_has_text_and_call_targets() {
        let code = b"\x48\x01\xd0\xe8\x08\x00\x00\x00\xff\x15\x02\x01\x00\x00";
        let decoded = disassemble(64, code, 0x1000);
        let decoded: Vec<_> = (decoded.iter())
            .map(|it| (it.address, &*it.text, it.target, it.got_entry))
            .collect();
        let expected = [
            (0x1000, "add    %rdx,%rax", None, None),
            (0x1003, "call   0x1010", Some(0x1010), None),
            (0x1008, "callq  *0x102(%rip)", None, Some(0x1110)),
        ];
        assert_eq!(decoded, expected);
    }
}
