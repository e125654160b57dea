//! Compares renderings without splitting the tags in them.

/// Returns the length of the common prefix of `left` and `right`, less any incomplete `<tag>` at its end.
pub fn count_common_prefix(left: &str, right: &str) -> usize {
    let common_characters = left.chars().zip(right.chars()).take_while(|(left, right)| left == right);
    let prefix = &left[..common_characters.map(|(character, _)| character.len_utf8()).sum()];
    prefix.rfind('<').filter(|&start| !prefix[start..].contains('>')).unwrap_or(prefix.len())
}

/// Returns the tag at the start of `text`: `<anything>`, or `[UPPER_CASE]`.
pub fn find_leading_tag(text: &str) -> Option<&str> {
    let length = match text.chars().next()? {
        '<' => text.find('>')?,
        '[' => text
            .find(']')
            .filter(|&end| !text[1..end].contains(|inner: char| !inner.is_ascii_uppercase() && inner != '_'))?,
        _ => return None,
    };
    Some(&text[..=length])
}
