// A plugin for benchmarks.hard_steps: y = x / (1 + |x| / limit).
// Version 1 is right. Version 2 has a planted bug: it leaves every 32nd element as it is.
// It is a custom operator of ONNX Runtime's, since TensorRT-RTX's parser takes no plugin.
//
//     g++ -std=c++17 -shared -fPIC -I ONNXRUNTIME/include soft_clip.cpp -o soft_clip.so

#include <onnxruntime_c_api.h>

#include <cmath>
#include <vector>

namespace {

constexpr uint32_t kApiVersion = 16;
OrtApi const* api;

struct Kernel {
    float limit = 1;
    char version[8] = "1";
};

void* create(OrtCustomOp const*, OrtApi const*, OrtKernelInfo const* info) {
    auto* kernel = new Kernel;
    size_t size = sizeof kernel->version;
    api->ReleaseStatus(api->KernelInfoGetAttribute_float(info, "limit", &kernel->limit));
    api->ReleaseStatus(
        api->KernelInfoGetAttribute_string(info, "plugin_version", kernel->version, &size));
    return kernel;
}

void compute(void* state, OrtKernelContext* context) {
    Kernel const& kernel = *static_cast<Kernel*>(state);
    OrtValue const* input;
    OrtValue* output;
    OrtTensorTypeAndShapeInfo* shape;
    size_t rank, count;
    float *x, *y;
    api->KernelContext_GetInput(context, 0, &input);
    api->GetTensorTypeAndShape(input, &shape);
    api->GetDimensionsCount(shape, &rank);
    api->GetTensorShapeElementCount(shape, &count);
    std::vector<int64_t> sizes(rank);
    api->GetDimensions(shape, sizes.data(), rank);
    api->ReleaseTensorTypeAndShapeInfo(shape);
    api->KernelContext_GetOutput(context, 0, sizes.data(), rank, &output);
    api->GetTensorMutableData(const_cast<OrtValue*>(input), reinterpret_cast<void**>(&x));
    api->GetTensorMutableData(output, reinterpret_cast<void**>(&y));
    for (size_t i = 0; i < count; ++i) {
        bool const skipped = kernel.version[0] == '2' && i % 32 == 31;
        y[i] = skipped ? x[i] : x[i] / (1 + std::fabs(x[i]) / kernel.limit);
    }
}

}  // namespace

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, OrtApiBase const* base) {
    api = base->GetApi(kApiVersion);
    static OrtCustomOp op{};
    op.version = 8;  // Of this structure. It needs none of the later fields.
    op.GetInputCharacteristic = op.GetOutputCharacteristic = [](OrtCustomOp const*, size_t) {
        return INPUT_OUTPUT_REQUIRED;
    };
    op.CreateKernel = create;
    op.KernelCompute = compute;
    op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    op.GetName = [](OrtCustomOp const*) { return "SoftClip"; };
    op.GetExecutionProviderType = [](OrtCustomOp const*) { return "CPUExecutionProvider"; };
    op.GetInputTypeCount = op.GetOutputTypeCount = [](OrtCustomOp const*) -> size_t { return 1; };
    op.GetInputType = op.GetOutputType = [](OrtCustomOp const*, size_t) {
        return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    };
    OrtCustomOpDomain* domain;
    api->CreateCustomOpDomain("plugins", &domain);
    api->CustomOpDomain_Add(domain, &op);
    return api->AddCustomOpDomain(options, domain);
}
