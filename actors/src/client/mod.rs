//! The caller's side of a session.
//!
//! A [`SessionHandle`] gives a [`Claim`], which is the right to change the session. Each change is an
//! [`Edit`] of the token log, which is undone when it is dropped unless it was kept. A generation's
//! [`Reader`] holds its edit, and keeps the tokens that were read.

mod handle;
mod reader;

pub use handle::{Claim, SessionHandle};
pub use reader::{Edit, Reader};
