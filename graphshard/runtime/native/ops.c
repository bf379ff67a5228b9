/* The custom ops of a rank's program. One kernel serves all: it hands its operands to Python, or,
 * for a sum of float32 on one host, straight to the mailbox.
 */

#include "mailbox.h"
#include "onnxruntime.h"

#define TRY(call)                                                                                  \
  for (Status *status = (call); status;) return status

enum { MAX_RANK = 64 }; /* as in numpy */

typedef struct {
  void *data;
  int type;
  size_t rank;
  int64_t dims[MAX_RANK];
} Tensor;

/* What one node does. Its last output is a token, an empty tensor that orders the nodes. */
typedef struct {
  void (*call)(size_t number); /* sets `outcome` */
  Mailbox *mailbox;
  size_t number, results;
  void *context; /* while Python is called */
  enum Outcome outcome;
} Kernel;

/* Those of the session that is being made. A node's attribute `call` is its place among them. */
Kernel *graphshard_kernels;
size_t graphshard_kernel_count;

static const Api *api;

static Status *operand(void *context, size_t index, Tensor *tensor) {
  void *value, *shape;
  TRY(api->KernelContext_GetInput(context, index, &value));
  TRY(api->GetTensorMutableData(value, &tensor->data));
  TRY(api->GetTensorTypeAndShape(value, &shape));
  /* These three cannot fail. */
  api->GetTensorElementType(shape, &tensor->type);
  api->GetDimensionsCount(shape, &tensor->rank);
  api->GetDimensions(shape, tensor->dims, MAX_RANK);
  api->ReleaseTensorTypeAndShapeInfo(shape);
  return tensor->rank > MAX_RANK ? api->CreateStatus(FAILED, "too many dimensions") : NULL;
}

static Status *result(void *context, size_t index, Tensor *tensor) {
  void *value;
  TRY(api->KernelContext_GetOutput(context, index, tensor->dims, tensor->rank, &value));
  return api->GetTensorMutableData(value, &tensor->data);
}

static int succeeded(Status *status) {
  if (status) api->ReleaseStatus(status);
  return !status;
}

int graphshard_operand(Kernel *kernel, size_t index, Tensor *tensor) {
  return succeeded(operand(kernel->context, index, tensor));
}

/* Allocates a result of the tensor's dims. */
int graphshard_result(Kernel *kernel, size_t index, Tensor *tensor) {
  return succeeded(result(kernel->context, index, tensor));
}

static Status *compute(void *state, void *context) {
  Kernel *kernel = state;
  Tensor tensor;
  if (kernel->mailbox) {
    TRY(operand(context, 0, &tensor));
    const float *x = tensor.data;
    size_t count = 1;
    for (size_t dim = 0; dim < tensor.rank; dim++) count *= (size_t)tensor.dims[dim];
    TRY(result(context, 0, &tensor));
    kernel->outcome = graphshard_sum(kernel->mailbox, x, tensor.data, count);
  } else {
    kernel->context = context;
    kernel->outcome = INTERRUPTED;
    kernel->call(kernel->number);
  }
  if (kernel->outcome != DONE) return api->CreateStatus(FAILED, "the call has failed");
  tensor.rank = 1;
  tensor.dims[0] = 0;
  return result(context, kernel->results, &tensor);
}

static Status *create(const Op *, const Api *, const void *info, void **kernel) {
  int64_t number;
  TRY(api->KernelInfoGetAttribute_int64(info, "call", &number));
  if ((uint64_t)number >= graphshard_kernel_count) return api->CreateStatus(FAILED, "no such call");
  *kernel = &graphshard_kernels[number];
  return NULL;
}

/* An op takes and gives any number of tensors, of any types. */
static const char *on_cpu(const Op *) { return NULL; }
static size_t one_list(const Op *) { return 1; }
static int variadic(const Op *, size_t) { return VARIADIC; }
static int any_type(const Op *, size_t) { return ANY_TYPE; }
static int default_memory(const Op *, size_t) { return DEFAULT_MEMORY; }
static int at_least_one(const Op *) { return 1; }
static int mixed(const Op *) { return 0; }
static void keep_kernel(void *) {}
static void keep_places(int *, int *) {}

static size_t over_first_operand(int **inputs, int **outputs) {
  static int first = 0;
  *inputs = *outputs = &first;
  return 1;
}

static const char *const NAMES[] = {"AllReduce", "AllGather", "ReduceScatter",
                                    "AllToAll",  "Permute",   "Draw"};
enum { ALL_REDUCE, OPS = sizeof NAMES / sizeof *NAMES };
static Op ops[OPS];

static const char *name(const Op *op) { return NAMES[op - ops]; }

/* onnxruntime's way in. Python lets one thread at a time come here. */
Status *RegisterCustomOps(void *options, const ApiBase *base) {
  static void *domain;
  if (!domain) {
    api = base->GetApi(API_VERSION);
    TRY(api->CreateCustomOpDomain("ai.graphshard.rank", &domain));
    for (size_t at = 0; at < OPS; at++) {
      ops[at] = (Op){
          .version = API_VERSION,
          .GetName = name,
          .GetExecutionProviderType = on_cpu,
          .GetInputType = any_type,
          .GetInputTypeCount = one_list,
          .GetOutputType = any_type,
          .GetOutputTypeCount = one_list,
          .KernelDestroy = keep_kernel,
          .GetInputCharacteristic = variadic,
          .GetOutputCharacteristic = variadic,
          .GetInputMemoryType = default_memory,
          .GetVariadicInputMinArity = at_least_one,
          .GetVariadicInputHomogeneity = mixed,
          .GetVariadicOutputMinArity = at_least_one,
          .GetVariadicOutputHomogeneity = mixed,
          .CreateKernelV2 = create,
          .KernelComputeV2 = compute,
          .GetMayInplace = at == ALL_REDUCE ? over_first_operand : NULL,
          .ReleaseMayInplace = keep_places,
      };
      TRY(api->CustomOpDomain_Add(domain, &ops[at]));
    }
  }
  return api->AddCustomOpDomain(options, domain);
}
