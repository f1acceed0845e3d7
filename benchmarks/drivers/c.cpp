// Times normkit's C interface on OpenMP's threads, as a C++ runtime would call it.

#include <normkit.h>
#include <omp.h>

#include <chrono>

namespace {

void run_on_openmp(void *, size_t jobs, void (*job)(void *, size_t), void *context) {
#pragma omp parallel for num_threads(jobs)
    for (size_t index = 0; index < jobs; ++index) job(context, index);
}

}  // namespace

// `Call` of benchmarks/engines/c.py.
struct Call {
    const char *activation;
    double eps;
    size_t kind, update, remove_mean, groups, slot_dim;
    const NormkitOperand *forward, *backward;
    size_t forward_count, backward_count;
};

// Makes `calls` calls and returns the seconds that they took, or gives `fail` the reason why not.
extern "C" double time_calls(const Call *call, size_t calls, void (*fail)(const char *)) {
    static NormkitThreads threads = {size_t(omp_get_max_threads()), run_on_openmp, nullptr};
    static NormkitEngine *engine = normkit_engine_new(&threads);
    static NormkitSaved *record = normkit_saved_new();

    NormkitSpec spec = normkit_spec(call->kind);
    spec.activation = call->activation;
    spec.eps = call->eps;
    spec.update = call->update;
    spec.remove_mean = call->remove_mean;
    spec.groups = call->groups;
    spec.slot_dim = call->slot_dim;
    NormkitSaved *saved = call->backward_count > 0 ? record : nullptr;

    auto start = std::chrono::steady_clock::now();
    for (size_t done = 0; done < calls; ++done) {
        auto status = normkit_forward(engine, &spec, call->forward, call->forward_count, saved);
        if (saved && status == NORMKIT_STATUS_OK) {
            status = normkit_backward(engine, saved, call->backward, call->backward_count);
        }
        if (status != NORMKIT_STATUS_OK) {
            fail(normkit_error());
            break;
        }
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}
