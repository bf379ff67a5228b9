/* The little of onnxruntime's C API that ops.c uses. Its wheel has no headers.
 *
 * The API is a table of functions that only grows at its end, so a function is known by its place.
 * A test holds these declarations against onnxruntime's own header.
 */

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 18, FAILED = 1, ANY_TYPE = 0, VARIADIC = 2, DEFAULT_MEMORY = 0 };

typedef struct Status Status; /* NULL for success */
typedef struct Op Op;

#define AT(place, name, result, ...)                                                               \
  struct {                                                                                         \
    void *before_##name[place];                                                                    \
    result (*name)(__VA_ARGS__);                                                                   \
  }

typedef union {
  Status *(*CreateStatus)(int code, const char *message);
  AT(26, CreateCustomOpDomain, Status *, const char *name, void **domain);
  AT(27, CustomOpDomain_Add, Status *, void *domain, const Op *op);
  AT(28, AddCustomOpDomain, Status *, void *options, void *domain);
  AT(51, GetTensorMutableData, Status *, void *value, void **data);
  AT(60, GetTensorElementType, Status *, const void *shape, int *type);
  AT(61, GetDimensionsCount, Status *, const void *shape, size_t *rank);
  AT(62, GetDimensions, Status *, const void *shape, int64_t *dims, size_t rank);
  AT(65, GetTensorTypeAndShape, Status *, const void *value, void **shape);
  AT(86, KernelInfoGetAttribute_int64, Status *, const void *info, const char *name, int64_t *out);
  AT(90, KernelContext_GetInput, Status *, const void *context, size_t index, void **value);
  AT(91, KernelContext_GetOutput, Status *, void *context, size_t index, const int64_t *dims,
     size_t rank, void **value);
  AT(93, ReleaseStatus, void, Status *status);
  AT(99, ReleaseTensorTypeAndShapeInfo, void, void *shape);
} Api;

typedef struct {
  const Api *(*GetApi)(uint32_t version);
} ApiBase;

struct Op {
  uint32_t version;
  void *CreateKernel;
  const char *(*GetName)(const Op *);
  const char *(*GetExecutionProviderType)(const Op *);
  int (*GetInputType)(const Op *, size_t);
  size_t (*GetInputTypeCount)(const Op *);
  int (*GetOutputType)(const Op *, size_t);
  size_t (*GetOutputTypeCount)(const Op *);
  void *KernelCompute;
  void (*KernelDestroy)(void *kernel);
  int (*GetInputCharacteristic)(const Op *, size_t);
  int (*GetOutputCharacteristic)(const Op *, size_t);
  int (*GetInputMemoryType)(const Op *, size_t);
  int (*GetVariadicInputMinArity)(const Op *);
  int (*GetVariadicInputHomogeneity)(const Op *);
  int (*GetVariadicOutputMinArity)(const Op *);
  int (*GetVariadicOutputHomogeneity)(const Op *);
  Status *(*CreateKernelV2)(const Op *, const Api *, const void *info, void **kernel);
  Status *(*KernelComputeV2)(void *kernel, void *context);
  void *InferOutputShapeFn;
  void *GetStartVersion;
  void *GetEndVersion;
  size_t (*GetMayInplace)(int **inputs, int **outputs);
  void (*ReleaseMayInplace)(int *inputs, int *outputs);
  void *GetAliasMap;
  void *ReleaseAliasMap;
};
