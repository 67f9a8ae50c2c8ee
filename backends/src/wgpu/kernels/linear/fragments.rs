//! The operations on cooperative matrices that `cooperative.rs` needs. CubeCL's WGSL compiler has none, so each is a
//! WGSL statement that travels in a comment, and [`uncomment`] sets it free.
//!
//! A subgroup has two matrices for each 16 tokens: `sums_N` for the present slice, and `totals_N` for the slices before it.

use cubecl::ir::{NonSemantic, Scope, Variable, VariableKind};
use cubecl::prelude::*;

use super::cooperative::{Halves, LINE, Partition, TURN_FOURS};

/// The rows and the columns of a cooperative matrix.
pub(in crate::wgpu) const SIDE: usize = 16;
pub(in crate::wgpu) const SUBGROUP_THREADS: usize = 32;
const MARKER: &str = "wgsl: ";
/// naga takes a whole workgroup's early return for divergence, and reports it under the rule for derivatives.
const DIRECTIVES: &str = "enable wgpu_cooperative_matrix; diagnostic(off, derivative_uniformity);";
const ZEROS: &str = "coop_mat16x16<f32, C>()";

/// Turns the comments of this module into statements.
pub(in crate::wgpu::kernels) fn uncomment(source: String) -> String {
    let comment = format!("// {MARKER}");
    match source.contains(&comment) {
        true => format!("{DIRECTIVES}{}", source.replace(&comment, "")),
        false => source,
    }
}

fn emit(scope: &mut Scope, statement: String) {
    scope.register(NonSemantic::Comment {
        content: format!("{MARKER}{statement}"),
    });
}

/// The name that CubeCL gives an array in workgroup memory.
fn name_of(array: Variable) -> String {
    let VariableKind::SharedArray { id, .. } = array.kind else {
        unreachable!("{array} is not in workgroup memory")
    };
    format!("shared_memory_{id}")
}

fn known(index: NativeExpand<usize>) -> usize {
    index.constant().expect("its loop is unrolled").as_usize()
}

/// Waits for the threads that share lines with this one.
pub(super) fn sync(_: Partition) {}

pub(super) mod sync {
    use super::*;

    pub fn expand(scope: &mut Scope, parts: Partition) {
        let group = if parts.row_groups == 1 {
            "subgroup"
        } else {
            "workgroup"
        };
        emit(scope, format!("{group}Barrier();"));
    }
}

pub(super) fn declare(_: Partition) {}

pub(super) mod declare {
    use super::*;

    pub fn expand(scope: &mut Scope, parts: Partition) {
        emit(
            scope,
            format!("let subgroup = local_invocation_id.x / {SUBGROUP_THREADS}u;"),
        );
        for fragment in 0..parts.token_fragments() {
            emit(scope, format!("var sums_{fragment} = {ZEROS};"));
            emit(scope, format!("var totals_{fragment} = {ZEROS};"));
        }
    }
}

/// Adds one turn's products to the sums.
pub(super) fn multiply_add(
    _weights: &SharedMemory<Halves>,
    _inputs: &SharedMemory<Halves>,
    _first_line: usize,
    _: Partition,
) {
}

pub(super) mod multiply_add {
    use super::*;

    pub fn expand(
        scope: &mut Scope,
        weights: NativeExpand<SharedMemory<Halves>>,
        inputs: NativeExpand<SharedMemory<Halves>>,
        first_line: NativeExpand<usize>,
        parts: Partition,
    ) {
        let first_line = known(first_line);
        let weights = name_of(weights.into());
        let inputs = name_of(inputs.into());
        let first_weight = format!("subgroup * {}u", SIDE * LINE);
        let first_input = format!(
            "subgroup / {}u * {}u",
            parts.row_groups,
            parts.input_lines * LINE
        );
        for column in (0..TURN_FOURS).step_by(SIDE / 4) {
            let rows = format!("&{weights}[{first_weight} + {column}u], {LINE}u");
            emit(
                scope,
                format!("{{ let rows = coopLoadT<coop_mat16x16<f16, A>>({rows});"),
            );
            for fragment in 0..parts.token_fragments() {
                let offset = (first_line + fragment * SIDE) * LINE + column;
                let tokens = format!(
                    "coopLoad<coop_mat16x16<f16, B>>(&{inputs}[{first_input} + {offset}u], {LINE}u)"
                );
                emit(
                    scope,
                    format!("sums_{fragment} = coopMultiplyAdd(rows, {tokens}, sums_{fragment});"),
                );
            }
            emit(scope, "}".into());
        }
    }
}

/// Moves the sums into the totals.
pub(super) fn end_slice(_: Partition) {}

pub(super) mod end_slice {
    use super::*;

    pub fn expand(scope: &mut Scope, parts: Partition) {
        for fragment in 0..parts.token_fragments() {
            emit(
                scope,
                format!("totals_{fragment} = totals_{fragment} + sums_{fragment};"),
            );
            emit(scope, format!("sums_{fragment} = {ZEROS};"));
        }
    }
}

/// Writes one matrix of each subgroup's totals, as `[subgroup, token, line]`.
pub(super) fn store(_to: &SharedMemory<f32>, _fragment: usize) {}

pub(super) mod store {
    use super::*;

    pub fn expand(
        scope: &mut Scope,
        to: NativeExpand<SharedMemory<f32>>,
        fragment: NativeExpand<usize>,
    ) {
        let fragment = known(fragment);
        let place = format!("&{}[subgroup * {}u]", name_of(to.into()), SIDE * SIDE);
        emit(
            scope,
            format!("coopStore(totals_{fragment}, {place}, {SIDE}u);"),
        );
    }
}
