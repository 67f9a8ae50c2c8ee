//! Sizes in bytes, as people write them in flags and files.

pub(crate) fn parse_size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit: Option<u64> = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    match (number.trim().parse::<f64>(), unit) {
        (Ok(number), Some(unit)) if number >= 0.0 => Ok((number * unit as f64) as u64),
        _ => Err("write a size such as 64MiB, 1.5GiB or 500MB".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("64MiB", 64 << 20),
            ("1.5 gib", 3 << 29),
            ("2G", 2 << 30),
            ("500MB", 500_000_000),
            ("0", 0),
        ] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "MiB", "-1GiB", "1,5GiB", "NaN", "12 pages"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
