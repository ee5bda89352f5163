// Compiled once per instruction set. The build defines DUNNOCK_ISA (a namespace of its own),
// DUNNOCK_ISA_NAME and DUNNOCK_ISA_HEADER.
#include "kernels/kernels.h"

#include "kernels/attention.h"
#include "kernels/compact.h"
#include "kernels/elementwise.h"
#include "kernels/linear.h"
#include "kernels/matmul.h"
#include "kernels/pages.h"
#include "kernels/panels.h"
#include "kernels/rounding.h"
#include "kernels/rowwise.h"
#include "kernels/turn.h"
#include "kernels/vocabulary.h"

namespace dunnock::DUNNOCK_ISA {

extern const Kernels kKernels;
constinit const Kernels kKernels = {
    .name = DUNNOCK_ISA_NAME,
    .panel_width = kPanelWidth,
    .panel_bytes = panel_bytes,
    .pack_panel = pack_panel,
    .unpack_row = unpack_row,
    .compact_bytes = compact_bytes,
    .compact_panel = compact_panel,
    .expand_panel = expand_panel,
    .round_weights = round_weights,
    .round_activations = round_activations,
    .rounded_floats = rounded_floats,
    .widen = widen,
    .dot_row = dot_row,
    .multiply = multiply,
    .remember = remember,
    .recall = recall,
    .attend = attend,
    .conclude = conclude,
    .elementwise = elementwise,
    .spread = spread,
    .reduce = reduce,
    .matmul = matmul,
    .normalise = normalise,
    .softmax = softmax,
    .rope = rope,
    .turn = turn,
    .largest = largest_of,
    .log_sum_exp = log_sum_exp,
    .find_above = find_above,
};

}  // namespace dunnock::DUNNOCK_ISA
