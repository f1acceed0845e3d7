// BatchNorm in oneDNN, behind the same entry point as the Rust driver.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <dnnl.hpp>
#include <string>
#include <utility>
#include <vector>

using namespace dnnl;
using flags = normalization_flags;

// `Call` of benchmarks/engines/native.py. A buffer that the case lacks is null.
struct Call {
    const char *norm, *activation, *dtype, *parameter_dtype;
    size_t rank, shape[5], channels, channels_last, training, groups, slot_dim, samples, threads;
    double eps, leak;
    void *x, *dy, *residual, *weight, *bias, *mean, *variance, *summary, *mask, *offsets;
    void *y, *dx, *dresidual, *dweight, *dbias;
};

using Fail = void (*)(const char* reason);

namespace {

const engine cpu(engine::kind::cpu, 0);

using Arguments = std::unordered_map<int, memory>;
using Passes = std::vector<std::pair<primitive, Arguments>>;

struct Activation {
    algorithm kind;
    float alpha, beta;
    // Whether backward can work from the output, which lets forward run in place.
    bool from_output;
};

Activation activation_of(const Call& call) {
    const std::unordered_map<std::string, Activation> known = {
        {"none", {algorithm::undef, 0, 0, true}},
        {"relu", {algorithm::eltwise_relu_use_dst_for_bwd, 0, 0, true}},
        {"leaky_relu", {algorithm::eltwise_relu_use_dst_for_bwd, float(call.leak), 0, true}},
        {"relu6", {algorithm::eltwise_clip_v2_use_dst_for_bwd, 0, 6, true}},
        {"tanh", {algorithm::eltwise_tanh_use_dst_for_bwd, 0, 0, true}},
        {"silu", {algorithm::eltwise_swish, 1, 0, false}},
    };
    return known.at(call.activation);
}

memory::desc tensor_of(const Call& call) {
    using tag = memory::format_tag;
    using type = memory::data_type;
    const std::unordered_map<std::string, type> types = {
        {"f32", type::f32}, {"f64", type::f64}, {"f16", type::f16}, {"bf16", type::bf16}};
    const tag first[] = {tag::nc, tag::ncw, tag::nchw, tag::ncdhw};
    const tag last[] = {tag::nc, tag::nwc, tag::nhwc, tag::ndhwc};
    memory::dims dims(call.shape, call.shape + call.rank);
    if (call.channels_last) std::rotate(dims.begin() + 1, dims.end() - 1, dims.end());
    return {dims, types.at(call.dtype), (call.channels_last ? last : first)[call.rank - 2]};
}

// Memory that outlives the call, so that its pages are warm the next time.
memory reused(memory& kept, const memory::desc& layout) {
    if (!kept || kept.get_desc() != layout) kept = memory(layout, cpu);
    return kept;
}

// The primitives of one call, in order. With `fused`, the first does the ReLU and the sum as well.
Passes plan(const Call& call, bool fused) {
    static memory kept_workspace, kept_sum;
    const auto tensor = tensor_of(call);
    const memory::desc vector({memory::dim(call.channels)}, memory::data_type::f32, {1});
    const auto like_x = [&](void* data) { return memory(tensor, cpu, data); };
    const auto per_channel = [&](void* data) { return memory(vector, cpu, data); };
    const auto act = activation_of(call);
    const bool separate_activation = !fused && act.kind != algorithm::undef;
    const auto mode = call.training ? prop_kind::forward_training : prop_kind::forward_inference;

    auto options = flags::use_scale | flags::use_shift;
    if (!call.training) options |= flags::use_global_stats;
    if (fused) options |= call.residual ? flags::fuse_norm_add_relu : flags::fuse_norm_relu;
    const batch_normalization_forward::primitive_desc norm(cpu, mode, tensor, tensor, call.eps,
                                                           options);

    const auto y = like_x(call.y);
    const auto sum = call.training && !act.from_output ? reused(kept_sum, tensor) : y;
    Arguments shared = {{DNNL_ARG_SRC, like_x(call.x)},
                        {DNNL_ARG_SCALE, per_channel(call.weight)},
                        {DNNL_ARG_MEAN, per_channel(call.mean)},
                        {DNNL_ARG_VARIANCE, per_channel(call.variance)}};
    if (fused && call.training)
        shared[DNNL_ARG_WORKSPACE] = reused(kept_workspace, norm.workspace_desc());
    auto forward = shared;
    forward.insert({{DNNL_ARG_SHIFT, per_channel(call.bias)}, {DNNL_ARG_DST, sum}});
    if (fused && call.residual) forward[DNNL_ARG_SRC_1] = like_x(call.residual);
    Passes passes = {{batch_normalization_forward(norm), forward}};

    eltwise_forward::primitive_desc activate;
    if (separate_activation) activate = {cpu, mode, act.kind, tensor, tensor, act.alpha, act.beta};
    const bool add_activates = call.residual && separate_activation && sum == y;
    if (call.residual && !fused) {
        post_ops after;
        if (add_activates) after.append_eltwise(act.kind, act.alpha, act.beta);
        primitive_attr attributes;
        attributes.set_post_ops(after);
        const binary::primitive_desc add(cpu, algorithm::binary_add, tensor, tensor, tensor,
                                         attributes);
        passes.push_back({binary(add),
                          {{DNNL_ARG_SRC_0, sum},
                           {DNNL_ARG_SRC_1, like_x(call.residual)},
                           {DNNL_ARG_DST, sum}}});
    }
    if (separate_activation && !add_activates)
        passes.push_back({eltwise_forward(activate), {{DNNL_ARG_SRC, sum}, {DNNL_ARG_DST, y}}});
    if (!call.training) return passes;

    auto dsum = like_x(call.dy);
    if (separate_activation) {
        const eltwise_backward::primitive_desc slope(cpu, act.kind, tensor, tensor, tensor,
                                                     act.alpha, act.beta, activate);
        const auto dy = std::exchange(dsum, like_x(call.residual ? call.dresidual : call.dx));
        const int kept = act.from_output ? DNNL_ARG_DST : DNNL_ARG_SRC;
        passes.push_back({eltwise_backward(slope),
                          {{kept, sum}, {DNNL_ARG_DIFF_DST, dy}, {DNNL_ARG_DIFF_SRC, dsum}}});
    } else if (call.residual && !fused) {
        const auto dresidual = like_x(call.dresidual);
        passes.push_back(
            {reorder(dsum, dresidual), {{DNNL_ARG_FROM, dsum}, {DNNL_ARG_TO, dresidual}}});
    }
    const batch_normalization_backward::primitive_desc gradients(
        cpu, prop_kind::backward, tensor, tensor, tensor, call.eps, options, norm);
    auto backward = shared;
    backward.insert({{DNNL_ARG_DIFF_DST, dsum},
                     {DNNL_ARG_DIFF_SRC, like_x(call.dx)},
                     {DNNL_ARG_DIFF_SCALE, per_channel(call.dweight)},
                     {DNNL_ARG_DIFF_SHIFT, per_channel(call.dbias)}});
    if (fused && call.residual) backward[DNNL_ARG_DIFF_SRC_1] = like_x(call.dresidual);
    passes.push_back({batch_normalization_backward(gradients), backward});
    return passes;
}

double time_plan(const Call& call, bool fused, size_t calls, Fail fail) try {
    stream queue(cpu);
    const auto passes = plan(call, fused);
    const auto start = std::chrono::steady_clock::now();
    for (size_t done = 0; done < calls; ++done)
        for (const auto& [pass, arguments] : passes) pass.execute(queue, arguments);
    queue.wait();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
} catch (const error& failure) {
    const std::string form = !fused ? "" : call.residual ? " + sum + ReLU" : " + ReLU";
    const auto missing = "no " + (call.dtype + (" BatchNorm" + form)) + " on this processor";
    fail(failure.status == dnnl_unimplemented ? missing.c_str() : failure.what());
    return NAN;
}

}  // namespace

extern "C" const char* version() {
    using std::to_string;
    const auto& v = *dnnl_version();
    static const auto text =
        to_string(v.major) + "." + to_string(v.minor) + "." + to_string(v.patch);
    return text.c_str();
}

extern "C" double time_calls(const Call* call, size_t calls, Fail fail) {
    return time_plan(*call, false, calls, fail);
}

extern "C" double time_fused_calls(const Call* call, size_t calls, Fail fail) {
    return time_plan(*call, true, calls, fail);
}
