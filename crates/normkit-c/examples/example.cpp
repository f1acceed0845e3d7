// Trains and evaluates a BatchNorm, runs a transformer's norm, and makes bad calls. It checks each
// result against the formulas, and exits with 1 if one is wrong.

#include <normkit.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace {

// A row-major tensor of floats.
struct Tensor {
    std::vector<int64_t> shape;
    std::vector<float> values;
    DLTensor description{};

    Tensor(std::vector<int64_t> sizes, float value = 0) : shape(std::move(sizes)) {
        int64_t count = 1;
        for (int64_t size : shape) count *= size;
        values.assign(count, value);
    }

    operator const DLTensor *() {
        description = {values.data(), {kDLCPU, 0}, int(shape.size()), {kDLFloat, 32, 1},
                       shape.data(),  nullptr,     0};
        return &description;
    }
};

// A real program hands over the pool that it already has.
void run_on_threads(void *pool, size_t jobs, void (*job)(void *, size_t), void *context) {
    ++*static_cast<std::atomic<int> *>(pool);
    std::vector<std::thread> threads;
    for (size_t index = 0; index < jobs; ++index) threads.emplace_back(job, context, index);
    for (auto &thread : threads) thread.join();
}

using Operands = std::vector<NormkitOperand>;

NormkitStatus forward(NormkitEngine *engine, const NormkitSpec &spec, const Operands &operands,
                      NormkitSaved *saved = nullptr) {
    return normkit_forward(engine, &spec, operands.data(), operands.size(), saved);
}

void expect(bool holds, const char *what) {
    if (holds) return;
    std::fprintf(stderr, "wrong: %s (latest error: %s)\n", what, normkit_error());
    std::exit(1);
}

bool near(double found, double exact) {
    return std::abs(found - exact) <= 1e-5 * std::max(1.0, std::abs(exact));
}

void batch_norm(NormkitEngine *engine) {
    // NHWC. Each channel alternates between 1 and 3, so its mean is 2 and its variance 1.
    Tensor x({16, 32, 32, 32}), y(x.shape), dy(x.shape, 1), dx(x.shape, 9);
    for (size_t at = 0; at < x.values.size(); ++at) x.values[at] = at / 32 % 2 ? 3 : 1;
    Tensor weight({32}, 2), dweight({32}), mean({32}, 0), variance({32}, 1);

    NormkitSpec spec = normkit_spec(NORMKIT_KIND_BATCH);
    spec.channel_axis = -1;
    spec.eps = 0;
    spec.activation = "relu";
    spec.update = NORMKIT_UPDATE_WEIGH_NEW;
    spec.tracks_biased = true;
    std::unique_ptr<NormkitSaved, void (*)(NormkitSaved *)> saved(normkit_saved_new(),
                                                                  normkit_saved_free);
    Operands inputs = {{"x", x}, {"weight", weight}, {"running_mean", mean},
                       {"running_var", variance}, {"y", y}};
    expect(forward(engine, spec, inputs, saved.get()) == NORMKIT_STATUS_OK, "training");
    expect(y.values[0] == 0 && near(y.values[32], 2), "y");
    expect(near(mean.values[0], 0.2) && near(variance.values[0], 1), "running statistics");

    Operands gradients = {{"x", x}, {"weight", weight}, {"dy", dy}, {"dx", dx}, {"dweight", dweight}};
    expect(normkit_backward(engine, saved.get(), gradients.data(), gradients.size()) ==
               NORMKIT_STATUS_OK, "backward");
    expect(near(dweight.values[0], 16 * 32 * 32 / 2) && near(dx.values[0], 0), "gradients");

    // Evaluation, over x.
    spec.update = NORMKIT_UPDATE_NOTHING;
    inputs.back() = {"y", x};
    expect(forward(engine, spec, inputs) == NORMKIT_STATUS_OK, "evaluation");
    expect(near(x.values[0], 2 * (1 - 0.2)), "y in place");
}

// total = x + gate * branch, and y = rms_norm(total) * (1 + scale), with a scale for each sample.
void modulated_rms_norm(NormkitEngine *engine) {
    Tensor x({2, 3, 8}, 1), branch(x.shape, 2), total(x.shape), y(x.shape);
    Tensor gate({8}, 0.5f), scale({2, 1, 8});
    std::fill(scale.values.begin() + 8, scale.values.end(), 3.0f);

    NormkitSpec spec = normkit_spec(NORMKIT_KIND_LAYER);
    spec.remove_mean = false;
    spec.eps = 0;
    Operands operands = {{"x", x},         {"branch", branch}, {"gate", gate},
                         {"scale", scale}, {"total", total},   {"y", y}};
    expect(forward(engine, spec, operands) == NORMKIT_STATUS_OK, "RMSNorm");
    expect(total.values[0] == 2 && near(y.values.front(), 1) && near(y.values.back(), 4), "its y");
}

void bad_calls(NormkitEngine *engine) {
    Tensor x({2, 6, 5}), y(x.shape, 7), weight({5});
    NormkitSpec spec = normkit_spec(NORMKIT_KIND_GROUP);
    auto refuses = [&](NormkitStatus status, const std::string &message) {
        expect(status == NORMKIT_STATUS_INVALID && normkit_error() == message, message.c_str());
    };
    refuses(forward(engine, spec, {{"x", x}, {"y", y}, {"weight", weight}}),
            "weight: expected 6 values, found 5");
    refuses(forward(engine, spec, {{"x", x}, {"why", y}}),
            "name: expected an operand's, once, found why");
    refuses(forward(engine, spec, {{"x", x}}), "y: expected one for this call, found None");
    NormkitSpec sloped = spec;
    sloped.activation = "relu";
    sloped.alpha = 0.1;
    refuses(forward(engine, sloped, {{"x", x}, {"y", y}}),
            "alpha: expected its default, as nothing uses it, found another value");
    refuses(forward(nullptr, spec, {{"x", x}, {"y", y}}), "engine: expected a pointer, found null");
    refuses(forward(engine, normkit_spec(99), {{"x", x}, {"y", y}}),
            "kind: expected 0 to 6, found 99");

    int64_t reversed[] = {1, 2, 12};
    DLTensor transposed = *static_cast<const DLTensor *>(y);
    transposed.strides = reversed;
    expect(forward(engine, spec, {{"x", x}, {"y", &transposed}}) == NORMKIT_STATUS_UNSUPPORTED,
           "strides that the engine cannot walk");

    spec.groups = 4;
    refuses(forward(engine, spec, {{"x", x}, {"y", y}}),
            "groups: expected a divisor of the 6 channels, found 4");
    expect(y.values == Tensor(x.shape, 7).values, "a refused call changes nothing");
}

}  // namespace

int main() {
    std::atomic<int> loops{0};
    NormkitThreads threads = {2, run_on_threads, &loops};
    NormkitEngine *engine = normkit_engine_new(&threads);
    batch_norm(engine);
    expect(loops > 0, "the caller's threads ran");
    modulated_rms_norm(engine);
    bad_calls(engine);
    normkit_engine_free(engine);
    std::puts("normkit's C interface works");
}
