"""The table of rules: where torch's shape code takes a branch without a guard, and why it may.

A rule answers only the kinds of predicate that it lists. Any other predicate from the same code
guards, and so does every predicate from code that no rule names. A rule is in force once the patch
that establishes its precondition has enabled it.

To add a rule, read every predicate of the function, on its CUDA branches too. Drop a guard only if
the result, the errors and the choice of kernel are all unaffected, and add a test that runs one
graph on both sides. The slow `test_operator_sweep.py` finds the guards that remain.
"""

from dataclasses import dataclass, field

from dimwise.torch.patches.shapes import policies
from dimwise.torch.patches.shapes.predicates import Predicate


@dataclass(frozen=True, eq=False)
class Rule:
    """`functions` and `callers` map a module or class, as `module:Class`, to function names."""

    predicates: Predicate
    policy: policies.Policy
    reason: str
    functions: dict[str, str] = field(default_factory=dict)
    """The Python functions that evaluate the predicates themselves, not through a callee."""
    callers: dict[str, str] = field(default_factory=dict)
    """The Python functions whose calls into C++ evaluate the predicates."""
    static_functions: dict[str, str] = field(default_factory=dict)
    """The Python functions that pass the predicates to `statically_known_*`."""
    files: str = ""
    """The C++ files that name themselves as the source of the predicates."""
    operators: str = ""
    """The ATen overloads whose composite C++ kernels evaluate the predicates."""


DYNAMO_GUARDS = "<guards>"
"""In `files`: the guards of an inner Dynamo trace, when they run on symbolic tensors."""

EMPTY, UNIT, REMAINDER = Predicate.EMPTY, Predicate.UNIT, Predicate.REMAINDER
EQUALITY, ORDER = Predicate.EQUALITY, Predicate.ORDER
# For code that tests no alignment, so that a remainder in it is a size, such as that of a pad.
EMPTY_SIZE = EMPTY | REMAINDER
SAME_SIZE = EMPTY_SIZE | UNIT | EQUALITY
STRIDE_ORDER = SAME_SIZE | ORDER

# Layouts

CONTIGUITY = Rule(
    SAME_SIZE,
    policies.use_default,
    "A tensor that is not known to be contiguous or empty goes to code that takes any strides.",
    functions={
        "torch._prims_common": "check_contiguous_sizes_strides is_contiguous "
        "is_channels_last_contiguous_2d is_channels_last_contiguous_3d "
        "_is_non_overlapping_and_dense_or_false compute_required_storage_length",
        "torch._functorch._aot_autograd.functional_utils": "has_same_metadata",
    },
    files="SymbolicShapeMeta.cpp EmptyTensor.cpp Resize.h",
)
STORED_CONTIGUITY = Rule(
    SAME_SIZE,
    policies.use_default,
    "The contiguity that C++ stores stays a formula, which is guarded if it is read.",
    files="Contiguity.h",
)
VIEW_OR_COPY = Rule(
    STRIDE_ORDER,
    policies.use_default_unless_unordered,
    "A copy has the values of the view. The layout is guarded if the program can tell them apart.",
    files="TensorBase.h TensorUtils.cpp",
)
VIEW_STRIDES = Rule(
    STRIDE_ORDER,
    policies.use_default,
    "The default finds no strides, and torch then guards on the view.",
    functions={"torch._subclasses.fake_impls": "_compute_stride _view_unbacked_meta"},
)
OUTPUT_STRIDES = Rule(
    STRIDE_ORDER,
    policies.assume_generic_sizes,
    "Strides tie only where a size is 0 or 1, and the stride of such a dimension is never used.",
    functions={
        "torch._prims_common": "compute_elementwise_output_logical_to_physical_perm "
        "are_strides_like_channels_last_or_false"
    },
    callers={
        "torch._meta_registrations": "meta_copy_ _pad2d_common meta__adaptive_avg_pool2d_backward "
        "meta_adaptive_max_pool2d meta_adaptive_max_pool2d_backward meta_max_pool3d_with_indices "
        "meta_max_pool3d_with_indices_backward upsample_nearest1d upsample_nearest2d_backward "
        "upsample_nearest3d meta_upsample_bimode2d_aa meta_upsample_bimode2d_aa_backward "
        "meta_convolution_backward _scatter_meta_output"
    },
)
STRIDE_SORTING = Rule(
    STRIDE_ORDER,
    policies.assume_generic_sizes_or_default,
    "The caller checks the sorted strides, so a wrong order only fails to prove density.",
    functions={"torch._prims_common:K": "__lt__"},
)

# Broadcasting. The patch guards each real broadcast before these rules apply.

BROADCAST_SHAPES = Rule(
    SAME_SIZE,
    policies.use_default,
    "A size that is not known to be 1 is known to equal the sizes that it meets.",
    functions={
        "torch._refs": "_broadcast_shapes",
        "torch._subclasses.fake_impls": "infer_size make_fast_binary_impl",
        "torch._meta_registrations": "meta_baddbmm",
        "torch._prims": "_broadcast_in_dim_meta",
    },
    files="ExpandUtils.h input_metadata.cpp",
)
EXPAND_OPERAND = Rule(
    SAME_SIZE,
    policies.assume_true,
    "Expanding to the common shape is also right for a tensor that has that shape.",
    functions={"torch._refs": "_maybe_broadcast"},
)
POINTWISE_META = Rule(
    STRIDE_ORDER,
    policies.assume_generic_sizes,
    "This C++ does what BROADCAST_SHAPES and OUTPUT_STRIDES cover in Python.",
    files="ElementwiseRefMeta.cpp",
)
EINSUM = Rule(
    SAME_SIZE,
    policies.use_default,
    "A size that is not known to be 1 is known to equal the others of its subscript.",
)

# Single operators

SMALL_INPUT_SHORTCUTS = Rule(
    EMPTY_SIZE | UNIT,
    policies.use_default,
    "The general path is also right for one element or none.",
    functions={
        "torch._refs.linalg": "vector_norm",
        "torch._meta_registrations": "meta_index_Tensor meta_gather scatter_gather_dtype_check "
        "scatter_shape_check",
    },
)
SPECIAL_ARGUMENTS = Rule(
    EMPTY_SIZE | UNIT,
    policies.use_default_if_hint_agrees,
    "`cat` skips an empty vector of any rank, and `repeat_interleave` broadcasts a single count. "
    "The default path checks the shapes, and is right wherever they match.",
    functions={"torch._refs": "cat"},
    operators="repeat_interleave.self_Tensor",
)
SMALL_DIMENSION_SHORTCUTS = Rule(
    EMPTY_SIZE | UNIT,
    policies.assume_generic_sizes_unless_equal,
    "A contraction or a pool to a size of 1 has the same value on the general path.",
    operators="tensordot.default inner.default adaptive_avg_pool1d.default "
    "adaptive_avg_pool2d.default adaptive_avg_pool3d.default",
)
RMS_NORM_LAYOUT = Rule(
    STRIDE_ORDER,
    policies.assume_generic_sizes_unless_equal,
    "Sizes are compared only to find the memory format, and in the argument check.",
    operators="rms_norm.default",
)
COPY_OVERLAP = Rule(
    STRIDE_ORDER,
    policies.assume_generic_sizes_unless_equal,
    "`copy` orders strides as OUTPUT_STRIDES does, and looks for a size above 1 with a stride of "
    "0. The patch has proved that no stride is 0.",
)
EMPTY_BATCH = Rule(
    EMPTY,
    policies.assume_generic_sizes_unless_equal,
    "The patches of `batch_norm` and attention have guarded where a kernel rejects an empty input.",
)
CPU_ATTENTION = Rule(
    EMPTY | UNIT,
    policies.assume_generic_sizes_unless_equal,
    "As EMPTY_BATCH. On the CPU, a size of 1 only admits more masks and strides to the fused "
    "kernel. On a GPU it also rules out cuDNN, so there it guards.",
)
MATMUL_FOLDING = Rule(
    SAME_SIZE,
    policies.use_default_unless_slower,
    "`bmm` is right for all strides. Where the traced call can use `mm` instead, that guards.",
    functions={"torch._decomp.decompositions": "should_fold"},
)
CONVOLUTION_BACKEND = Rule(
    STRIDE_ORDER,
    policies.use_hint_unless_equal,
    "ATen selects the back end again at run time. The trace needs only the output's layout, and "
    "the patch has checked that all candidates give the same one.",
)
CONVOLUTION_FORMAT = Rule(
    STRIDE_ORDER,
    policies.assume_generic_sizes,
    "As OUTPUT_STRIDES, for the memory format of a convolution.",
)
SUBGRAPH_OPERANDS = Rule(
    SAME_SIZE,
    policies.assume_positive_sizes,
    "Dynamo tests whether the operands of a branch are empty, and the branch also runs if so.",
    functions={"torch._subclasses.meta_utils:MetaConverter": "meta_tensor"},
    files=DYNAMO_GUARDS,
)

# Inductor

LOWERED_BROADCAST = Rule(
    UNIT,
    policies.use_default,
    "Tracing has guarded each real broadcast, so a size that is not known to be 1 matches.",
    functions={
        "torch._inductor.lowering": "broadcast_symbolic_shapes broadcast_tensors",
        "torch._inductor.ir:ExpandView": "_normalize_size create make_reindexer",
    },
)
LOWERED_SLICE = Rule(
    STRIDE_ORDER,
    policies.use_default,
    "The default clamps the bounds with `Min` and `Max`.",
    functions={"torch._inductor.lowering": "_compute_slice_index"},
)
EMPTY_CAT_OPERAND = Rule(
    EMPTY_SIZE,
    policies.use_default_unless_slower,
    "An empty operand that is kept adds no element.",
    functions={"torch._inductor.decomposition": "cat"},
)
REDUNDANT_COPY = Rule(
    SAME_SIZE,
    policies.use_default_unless_slower,
    "The default keeps a view or a copy that would be redundant if the sizes were equal.",
    functions={
        "torch._inductor.ir": "significant_strides_equal",
        "torch._inductor.fx_passes.joint_graph": "definitely_equal",
    },
)
INPLACE_OVERLAP = Rule(
    STRIDE_ORDER,
    policies.abort_query,
    "Views that are not proved disjoint are treated as overlapping, and not written in place.",
)
LOWERED_RESHAPE = Rule(
    STRIDE_ORDER,
    policies.assume_generic_sizes_or_package_default,
    "Any order of comparisons gives a right index, because the grouped sizes are then checked.",
    functions={"torch._inductor.ir:View": "_dynamic_reshape_indexer"},
)
LOWERED_STRIDE_ORDER = Rule(
    STRIDE_ORDER,
    policies.assume_generic_sizes_or_package_default,
    "Strides tie only where a size is 0 or 1. The default copies into the required order.",
    functions={"torch._inductor.ir:Layout": "is_stride_ordered _stride_expr_ge_or_false"},
)
PACKAGE_ALGORITHMS = Rule(
    STRIDE_ORDER,
    policies.use_default_in_package,
    "A guard in an AOTInductor package would reject sizes. The default is ATen's kernel, which "
    "selects its algorithm at run time.",
    functions={
        "torch._inductor.decomposition": "mm addmm",
        "torch._inductor.lowering": "sort_stable",
    },
)
PACKAGE_TUNING = Rule(
    STRIDE_ORDER,
    policies.use_hint_in_package,
    "A guard in an AOTInductor package would reject sizes, and either choice gives the values.",
    functions={
        "torch._inductor.codegen.cpp:CppKernel": "need_use_acc_helper",
        "torch._inductor.utils": "argsort",
    },
)
FUSION_AT_SIZE_ONE = Rule(
    UNIT | ORDER,
    policies.ignore_boundary,
    "Inductor requires a factor above 1 only to skip a trivial split or an outer product of one "
    "row. Both are also right for a factor of 1.",
    static_functions={
        "torch._inductor.codegen.simd:SIMDKernel": "_split_iteration_ranges",
        "torch._inductor.ir:ExternKernel": "require_strides",
        "torch._inductor.decomposition": "mm addmm",
    },
)
