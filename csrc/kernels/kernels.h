// The kernels that module.cpp exports. Each writes into tensors that the Python op of its family has allocated.
#pragma once

#include <tuple>
#include <utility>

#include "tensor.h"

namespace ernie {

namespace attention {
void forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bounds, const Tensor& by_query,
             float scale, const Tensor& out, const Tensor& lse);
void backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bounds, const Tensor& by_query,
              const Tensor& by_key, float scale, const Tensor& out, const Tensor& lse, const Tensor& grad_out,
              const Tensor& grad_lse, const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v);
void decode(const Tensor& q, const Tensor& key_cache, const Tensor& value_cache, const Tensor& page_table,
            const Tensor& lengths, float scale, const Tensor& out);
}  // namespace attention

void rms_norm_forward(const Tensor& x, const MaybeTensor& residual, const Tensor& weight, const Tensor& normed,
                      const MaybeTensor& total, float eps);
void rms_norm_backward(const Tensor& grad, const MaybeTensor& grad_total, const Tensor& x, const Tensor& weight,
                       const Tensor& grad_x, const Tensor& grad_weight, float eps);
void rotate_pairs(const Tensor& x, const Tensor& table, const Tensor& out, float direction);
void swiglu_forward(const Tensor& gate_up, const Tensor& out);
void swiglu_backward(const Tensor& grad, const Tensor& gate_up, const Tensor& grad_gate_up);

void statistics_forward(const Tensor& hidden, const Tensor& weight, const Tensor& targets, const Tensor& statistics,
                        float scale, const MaybeTensor& kept);
void statistics_backward(const Tensor& hidden, const Tensor& weight, const Tensor& targets, const Tensor& terms,
                         const Tensor& grad_hidden, const MaybeTensor& grad_weight, float scale,
                         const MaybeTensor& kept);

void linear(const Tensor& x, const Tensor& weight, const Tensor& out);

// See moe/operands.py.
using Operand = std::pair<Tensor, MaybeTensor>;
using LayoutTensors = std::tuple<Tensor, Tensor, Tensor>;

void count(const Tensor& ids, const Tensor& result);
void sort(const Tensor& ids, const LayoutTensors& tensors);
void combine(const Tensor& rows, const LayoutTensors& tensors, const Tensor& result);
void convert_rows(const Operand& from, const Operand& to);
void quantize_weights(const Tensor& weights, int64_t parts, const Tensor& values, const Tensor& scales,
                      const Tensor& transposed);

void project_up(const Operand& inputs, const Operand& gate_up, const Tensor& routing_weights,
                const LayoutTensors& tensors, const std::optional<Operand>& hidden_out,
                const Operand& activations_out);
void project(const Operand& rows, const Operand& weights, const LayoutTensors& tensors, const Tensor& result);
void project_back(const Operand& grads, const Operand& down, const Operand& hidden_in, const Tensor& routing_weights,
                  const LayoutTensors& tensors, const Operand& grad_hidden_out, const Operand& activations_out,
                  const Tensor& grad_routing_out);
void weight_gradients(const Operand& inputs, const Operand& grads, const Operand& grad_hidden,
                      const Operand& activations, const LayoutTensors& tensors,
                      const MaybeTensor& grad_gate_up, const MaybeTensor& grad_down, bool accumulate);

void route(const Tensor& all_logits, const Tensor& biases, const MaybeTensor& expert_mask,
           const MaybeTensor& forced_ids, float floor, const Tensor& ids_out, const Tensor& weights_out);
void route_backward(const Tensor& all_logits, const Tensor& all_ids, const Tensor& grad_weights, float floor,
                    const Tensor& grad_logits);

}  // namespace ernie
