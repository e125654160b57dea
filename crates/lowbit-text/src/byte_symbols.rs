//! GPT-2's `bytes_to_unicode`, the alphabet of byte-level BPE. Printable Latin-1 bytes map to themselves, and the rest
//! in order from U+0100.

const FIRST_SUBSTITUTE: u32 = 0x100;

fn iter_unprintable_bytes() -> impl Iterator<Item = u8> {
    (0x00..=0x20).chain(0x7f..=0xa0).chain([0xad])
}

/// Returns the symbols of `bytes`.
pub fn encode_bytes(bytes: &[u8]) -> String {
    let encode_byte = |&byte: &u8| {
        let index = iter_unprintable_bytes().position(|unprintable| unprintable == byte);
        index.and_then(|index| char::from_u32(FIRST_SUBSTITUTE + index as u32)).unwrap_or(byte.into())
    };
    bytes.iter().map(encode_byte).collect()
}

/// Returns the byte of `symbol`, or `None` if it is not in the alphabet.
pub fn decode_symbol(symbol: char) -> Option<u8> {
    u8::try_from(symbol).ok().or_else(|| iter_unprintable_bytes().nth((u32::from(symbol) - FIRST_SUBSTITUTE) as usize))
}
