//! The lines of `actorlm chat` that are commands, not turns.

use std::path::{Path, PathBuf};

use actorlm::{Image, Session};

use crate::Failure;

const HELP: &str = "\
/clear        forget the conversation, but for its system prompt
/image FILE   show an image with the next turn
/undo         take back the last turn
/save [FILE]  save the conversation to FILE, or to that of --save
/exit         leave, as Ctrl-D does
/help         show this
Any other line is a turn. Ctrl-C stops an answer.";

#[derive(Debug, PartialEq)]
pub enum Command<'a> {
    Help,
    Clear,
    Image(&'a str),
    Undo,
    Save(Option<&'a Path>),
    Exit,
}

impl<'a> Command<'a> {
    /// A line such as `/etc/hosts is empty` is a turn, and gives `None`.
    pub fn parse(line: &'a str) -> Option<Self> {
        let line = line.trim();
        Some(
            match line.split_once(char::is_whitespace).unwrap_or((line, "")) {
                ("/help", "") => Self::Help,
                ("/clear", "") => Self::Clear,
                ("/image", file) => Self::Image(file.trim_start()),
                ("/undo", "") => Self::Undo,
                ("/exit", "") => Self::Exit,
                ("/save", "") => Self::Save(None),
                ("/save", file) => Self::Save(Some(Path::new(file.trim_start()))),
                _ => return None,
            },
        )
    }

    /// Leaving is up to the caller. `images` are those for the next turn.
    pub async fn run(
        self,
        session: &Session,
        save_flag: Option<&Path>,
        images: &mut Vec<Image>,
    ) -> Result<(), Failure> {
        match self {
            Self::Help => eprintln!("{HELP}"),
            Self::Clear => {
                session.clear().await?;
                images.clear();
                eprintln!("(cleared)");
            }
            Self::Image("") => {
                return Err("name a file, as in /image photo.jpg".into());
            }
            Self::Image(file) => {
                images.push(Image::open(as_a_shell_reads(file))?);
                eprintln!("(the next turn will show it)");
            }
            Self::Undo => match session.undo().await?.is_empty() {
                true => eprintln!("(there is no turn to take back)"),
                false => eprintln!("(took back the last turn)"),
            },
            Self::Save(file) => {
                let file = file
                    .or(save_flag)
                    .ok_or("name a file, as in /save talk.session")?;
                session.save(file).await?;
                eprintln!("(saved to {})", file.display());
            }
            Self::Exit => {}
        }
        Ok(())
    }
}

/// A terminal quotes or escapes the path of a file that is dropped on it.
fn as_a_shell_reads(typed: &str) -> PathBuf {
    let path = typed.trim_matches(['"', '\'']).replace("\\ ", " ");
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
