// A TensorRT plugin for benchmarks.hard_steps: y = x / (1 + |x| / limit).
// Version 1 is right. Version 2 has a planted bug: it leaves every 32nd element as it is.
//
//     g++ -shared -fPIC -I TENSORRT/include -I CUDA/include soft_clip.cpp -o soft_clip.so
//
// It computes on the host and finds the driver when it runs, so it links against nothing.

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cmath>
#include <cstring>
#include <vector>

using namespace nvinfer1;

namespace {

template <typename... Arguments>
int driver(char const* name, Arguments... arguments) {
    static void* library = dlopen("libcuda.so.1", RTLD_NOW);
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

class SoftClip : public IPluginV3,
                 public IPluginV3OneCore,
                 public IPluginV3OneBuild,
                 public IPluginV3OneRuntime {
public:
    SoftClip(char const* version, float limit) : version_(version), limit_(limit) {}

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }
    IPluginV3* clone() noexcept override { return new SoftClip(version_, limit_); }
    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

    char const* getPluginName() const noexcept override { return "SoftClip"; }
    char const* getPluginVersion() const noexcept override { return version_; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    int32_t getNbOutputs() const noexcept override { return 1; }

    int32_t configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*,
                            int32_t) noexcept override {
        return 0;
    }
    int32_t onShapeChange(PluginTensorDesc const*, int32_t, PluginTensorDesc const*,
                          int32_t) noexcept override {
        return 0;
    }
    int32_t getOutputDataTypes(DataType* outputs, int32_t, DataType const* inputs,
                               int32_t) const noexcept override {
        outputs[0] = inputs[0];
        return 0;
    }
    int32_t getOutputShapes(DimsExprs const* inputs, int32_t, DimsExprs const*, int32_t,
                            DimsExprs* outputs, int32_t, IExprBuilder&) noexcept override {
        outputs[0] = inputs[0];
        return 0;
    }
    bool supportsFormatCombination(int32_t position, DynamicPluginTensorDesc const* tensors, int32_t,
                                   int32_t) noexcept override {
        PluginTensorDesc const& tensor = tensors[position].desc;
        return tensor.type == DataType::kFLOAT && tensor.format == TensorFormat::kLINEAR;
    }
    PluginFieldCollection const* getFieldsToSerialize() noexcept override { return &fields_; }

    int32_t enqueue(PluginTensorDesc const* described, PluginTensorDesc const*,
                    void const* const* inputs, void* const* outputs, void*,
                    cudaStream_t stream) noexcept override {
        size_t count = 1;
        for (int axis = 0; axis < described->dims.nbDims; ++axis) count *= described->dims.d[axis];
        std::vector<float> values(count);
        size_t const bytes = count * sizeof(float);
        int failed = driver("cuMemcpyDtoHAsync_v2", values.data(), inputs[0], bytes, stream);
        failed |= driver("cuStreamSynchronize", stream);
        for (size_t i = 0; i < count; ++i) {
            if (version_[0] == '2' && i % 32 == 31) continue;
            values[i] /= 1 + std::fabs(values[i]) / limit_;
        }
        failed |= driver("cuMemcpyHtoDAsync_v2", outputs[0], values.data(), bytes, stream);
        return failed | driver("cuStreamSynchronize", stream);
    }

private:
    char const* version_;
    float limit_;
    PluginField field_{"limit", &limit_, PluginFieldType::kFLOAT32, 1};
    PluginFieldCollection fields_{1, &field_};
};

class Creator : public IPluginCreatorV3One {
public:
    explicit Creator(char const* version) : version_(version) {}

    char const* getPluginName() const noexcept override { return "SoftClip"; }
    char const* getPluginVersion() const noexcept override { return version_; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    PluginFieldCollection const* getFieldNames() noexcept override { return &fields_; }

    IPluginV3* createPlugin(char const*, PluginFieldCollection const* given,
                            TensorRTPhase) noexcept override {
        float limit = 1;
        for (int i = 0; i < given->nbFields; ++i) {
            PluginField const& field = given->fields[i];
            if (field.data && !std::strcmp(field.name, "limit")) {
                std::memcpy(&limit, field.data, sizeof limit);
            }
        }
        return new SoftClip(version_, limit);
    }

private:
    char const* version_;
    PluginField field_{"limit", nullptr, PluginFieldType::kFLOAT32, 1};
    PluginFieldCollection fields_{1, &field_};
};

}  // namespace

extern "C" void setLoggerFinder(ILoggerFinder*) {}

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) {
    static Creator right("1"), buggy("2");
    static IPluginCreatorInterface* const creators[] = {&right, &buggy};
    count = 2;
    return creators;
}
