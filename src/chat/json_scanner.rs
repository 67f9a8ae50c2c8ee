//! Follows JSON as a model or a client writes it, one character at a time, and mends its common slips.

/// Copies JSON without its white space. Raw control characters and stray backslashes in strings are escaped.
#[derive(Default)]
pub(crate) struct JsonScanner {
    depth: usize,
    is_in_string: bool,
    follows_backslash: bool,
}

impl JsonScanner {
    /// How many objects and arrays are open.
    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn is_in_string(&self) -> bool {
        self.is_in_string
    }

    pub fn push(&mut self, c: char, out: &mut String) {
        if self.follows_backslash {
            self.follows_backslash = false;
            if "\"\\/bfnrtu".contains(c) {
                out.extend(['\\', c]);
            } else {
                push_escaped('\\', out);
                push_escaped(c, out);
            }
            return;
        }
        match c {
            '"' => self.is_in_string = !self.is_in_string,
            '\\' if self.is_in_string => {
                self.follows_backslash = true;
                return;
            }
            _ if self.is_in_string => return push_escaped(c, out),
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ if c.is_whitespace() => return,
            _ => {}
        }
        out.push(c);
    }
}

/// Adds a character to the inside of a JSON string.
pub(crate) fn push_escaped(c: char, out: &mut String) {
    if c >= ' ' && c != '"' && c != '\\' {
        out.push(c);
    } else {
        let quoted = serde_json::Value::from(c.to_string()).to_string();
        out.push_str(&quoted[1..quoted.len() - 1]);
    }
}
