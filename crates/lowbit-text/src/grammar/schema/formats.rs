//! The string formats that are enforced, as regular expressions.

/// A year that is divisible by 4 but not by 100, or by 400.
const LEAP_YEAR: &str = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)";
/// Every `MM-DD` except February 29.
const MONTH_AND_DAY: &str =
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)";
const HOUR_AND_MINUTE: &str = "(?:[01][0-9]|2[0-3]):[0-5][0-9]";
const DURATION_DATE: &str = "(?:[0-9]+D|[0-9]+M(?:[0-9]+D)?|[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?)";
const DURATION_TIME: &str = "T(?:[0-9]+S|[0-9]+M(?:[0-9]+S)?|[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?)";
const DECIMAL_OCTET: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX_DIGIT: &str = "[0-9A-Fa-f]";
const HOST_LABEL: &str = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
const EMAIL_ATOM: &str = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+";
const EMAIL_QUOTED_STRING: &str = r#""(?:[ !#-\[\]-~]|\\[ -~])*""#;
/// An unreserved character, a sub-delimiter or a percent-encoded byte.
const URI_CHARACTER: &str = "(?:[A-Za-z0-9._~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})";

/// Returns the anchored pattern of the format `name`, if it is supported.
pub fn get_format_pattern(name: &str) -> Option<String> {
    let pattern = match name {
        "date" => build_date(),
        "time" => build_time(),
        "date-time" => format!("{}[Tt]{}", build_date(), build_time()),
        "duration" => format!("P(?:{DURATION_DATE}(?:{DURATION_TIME})?|{DURATION_TIME}|[0-9]+W)"),
        "email" => build_email(),
        "hostname" => build_hostname(),
        "ipv4" => build_ipv4(),
        "ipv6" => build_ipv6(),
        "uri" => build_uri(),
        "uuid" => format!("{HEX_DIGIT}{{8}}(?:-{HEX_DIGIT}{{4}}){{3}}-{HEX_DIGIT}{{12}}"),
        _ => return None,
    };
    Some(format!("^{pattern}$"))
}

/// RFC 3339's `full-date`.
fn build_date() -> String {
    format!("(?:[0-9]{{4}}-{MONTH_AND_DAY}|{LEAP_YEAR}-02-29)")
}

/// RFC 3339's `full-time`.
fn build_time() -> String {
    format!(r"{HOUR_AND_MINUTE}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|[+-]{HOUR_AND_MINUTE})")
}

/// RFC 5321's `Mailbox`.
fn build_email() -> String {
    let local_part = format!(r"(?:{EMAIL_ATOM}(?:\.{EMAIL_ATOM})*|{EMAIL_QUOTED_STRING})");
    format!(r"{local_part}@(?:{}|\[(?:{}|[Ii][Pp][Vv]6:{})\])", build_hostname(), build_ipv4(), build_ipv6())
}

fn build_hostname() -> String {
    format!(r"{HOST_LABEL}(?:\.{HOST_LABEL})*")
}

fn build_ipv4() -> String {
    format!(r"{DECIMAL_OCTET}(?:\.{DECIMAL_OCTET}){{3}}")
}

/// RFC 3986's `IPv6address`: eight groups, or at most seven around a `::`. An IPv4 address may replace the last two.
fn build_ipv6() -> String {
    const GROUP_COUNT: usize = 8;
    let group = format!("{HEX_DIGIT}{{1,4}}");
    let build_suffix = |group_count: usize| match group_count {
        0 => String::new(),
        1 => group.clone(),
        _ => format!("(?:{group}:){{{}}}(?:{group}:{group}|{})", group_count - 2, build_ipv4()),
    };

    let mut alternatives = vec![build_suffix(GROUP_COUNT)];
    for suffix_count in 0..GROUP_COUNT {
        let prefix = match GROUP_COUNT - 1 - suffix_count {
            0 => String::new(),
            max_count => format!("(?:(?:{group}:){{0,{}}}{group})?", max_count - 1),
        };
        alternatives.push(format!("{prefix}::{}", build_suffix(suffix_count)));
    }
    format!("(?:{})", alternatives.join("|"))
}

/// RFC 3986's `URI`.
fn build_uri() -> String {
    let host = format!(r"(?:\[{}\]|{URI_CHARACTER}*)", build_ipv6());
    let authority = format!("(?:(?:{URI_CHARACTER}|:)*@)?{host}(?::[0-9]*)?");
    let path_character = format!("(?:{URI_CHARACTER}|[:@])");
    let segments = format!("(?:/{path_character}*)*");
    let query = format!("(?:{path_character}|[/?])*");
    let hierarchy = format!("(?://{authority}{segments}|/?(?:{path_character}+{segments})?)");
    format!(r"[A-Za-z][A-Za-z0-9+.-]*:{hierarchy}(?:\?{query})?(?:#{query})?")
}
