; What every kernel shares: XLA's handler, and the sharing of a batch among threads.
; The layouts are those of xla/ffi/api/c_api.h, on a 64-bit machine. Memory and locks come
; from Python's C API, which has them on every system and needs no GIL for them.

%Buffers = type { i64, ptr, i64, ptr, ptr }            ; ..., count, types, buffers
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers }
%Buffer = type { i64, ptr, i32, ptr }                  ; ..., data
%Api = type { i64, ptr, [3 x i64], ptr, [13 x ptr] }   ; ..., functions
%StateArgs = type { i64, ptr, ptr, i32, ptr, ptr }     ; ..., context, stage, type, state
%CountArgs = type { i64, ptr, ptr, ptr }               ; ..., context, count
%TaskArgs = type { i64, ptr, ptr, ptr, ptr }           ; ..., context, task, data

%Kernel = type { ptr, i64 }                            ; function, whether it is in use
%Call = type { ptr, i64, ptr, i64 }                    ; failure, code, frame, in a batch
; 0 call, 1 function, 2 bytes of an arena, 3 bytes of its addresses, 4 groups, 5 groups in
; a share, 6 next group, 7 groups left, 8 holders, 9 a lock, held while any group is left
%Job = type { ptr, ptr, i64, i64, i64, i64, i64, i64, i64, ptr }
%Terms = type { ptr, ptr, i64, i64, i64, i64 }        ; the part that never changes

@implicit_ad_type = global i64 0
; Python's handler, for all but running a kernel: (frame, failure, code) -> error.
@implicit_ad_python = global ptr null

declare ptr @PyMem_RawMalloc(i64)
declare void @PyMem_RawFree(ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare void @PyThread_free_lock(ptr)

define void @implicit_ad_release(ptr %kernel) {
  %used = getelementptr %Kernel, ptr %kernel, i32 0, i32 1
  store atomic i64 0, ptr %used release, align 8
  ret void
}

; Calls a function of the API, after filling in the fields that all arguments start with.
define internal ptr @xla(ptr %frame, i64 %function, ptr %args, i64 %size) {
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %context.at = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context.at
  store i64 %size, ptr %args
  %extension = getelementptr ptr, ptr %args, i64 1
  store ptr null, ptr %extension
  %own = getelementptr ptr, ptr %args, i64 2
  store ptr %context, ptr %own
  %fn.at = getelementptr %Api, ptr %api, i32 0, i32 4, i64 %function
  %fn = load ptr, ptr %fn.at
  %error = call ptr %fn(ptr %args)
  ret ptr %error
}

; Destroys an error. Its arguments have it where the others have their context.
define internal void @ignore(ptr %frame, ptr %error) {
  %args = alloca [3 x ptr]
  %none = icmp eq ptr %error, null
  br i1 %none, label %done, label %destroy
destroy:
  store [3 x ptr] [ptr inttoptr (i64 24 to ptr), ptr null, ptr null], ptr %args
  %error.at = getelementptr ptr, ptr %args, i64 2
  store ptr %error, ptr %error.at
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %fn.at = getelementptr %Api, ptr %api, i32 0, i32 4, i64 2
  %fn = load ptr, ptr %fn.at
  call void %fn(ptr %args)
  br label %done
done:
  ret void
}

define internal ptr @address(ptr %buffers, i64 %i) {
  %list.at = getelementptr %Buffers, ptr %buffers, i32 0, i32 4
  %list = load ptr, ptr %list.at
  %buffer.at = getelementptr ptr, ptr %list, i64 %i
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.at
  ret ptr %data
}

; Writes the addresses of the first buffers into a table, and returns its end.
define internal ptr @list(ptr %buffers, i64 %count, ptr %table) {
entry:
  br label %head
head:
  %i = phi i64 [0, %entry], [%next, %body]
  %slot = getelementptr ptr, ptr %table, i64 %i
  %more = icmp slt i64 %i, %count
  br i1 %more, label %body, label %done
body:
  %data = call ptr @address(ptr %buffers, i64 %i)
  store ptr %data, ptr %slot
  %next = add i64 %i, 1
  br label %head
done:
  ret ptr %slot
}

define internal ptr @aligned(ptr %memory) {
  %later = getelementptr i8, ptr %memory, i64 63
  %start = call ptr @llvm.ptrmask.p0.i64(ptr %later, i64 -64)
  ret ptr %start
}

; The last result is the kernel's arena.
define ptr @implicit_ad_handler(ptr %frame) {
  %state = alloca %StateArgs
  %call = alloca %Call
  %python = load ptr, ptr @implicit_ad_python
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %query = icmp ne ptr %extension, null
  br i1 %query, label %kind, label %stage
kind:
  %kind.at = getelementptr i64, ptr %extension, i64 1
  %which = load i32, ptr %kind.at
  %metadata = icmp eq i32 %which, 1
  br i1 %metadata, label %other, label %stage
stage:
  %stage.at = getelementptr %Frame, ptr %frame, i32 0, i32 4
  %now = load i32, ptr %stage.at
  %executes = icmp eq i32 %now, 3
  br i1 %executes, label %find, label %other
other:
  %answer = call ptr %python(ptr %frame, ptr null, i64 0)
  ret ptr %answer
find:
  store %StateArgs { i64 0, ptr null, ptr null, i32 0, ptr @implicit_ad_type, ptr null }, ptr %state
  %error = call ptr @xla(ptr %frame, i64 8, ptr %state, i64 48)
  %found = icmp eq ptr %error, null
  br i1 %found, label %run, label %lost
lost:
  ret ptr %error
run:
  %kernel.at = getelementptr %StateArgs, ptr %state, i32 0, i32 5
  %kernel = load ptr, ptr %kernel.at
  %fn = load ptr, ptr %kernel
  %inputs = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %inputs.at = getelementptr %Buffers, ptr %inputs, i32 0, i32 2
  %inputs.count = load i64, ptr %inputs.at
  %results = getelementptr %Frame, ptr %frame, i32 0, i32 6
  %results.at = getelementptr %Buffers, ptr %results, i32 0, i32 2
  %results.all = load i64, ptr %results.at
  %results.count = sub i64 %results.all, 1
  %memory = call ptr @address(ptr %results, i64 %results.count)
  %arena = call ptr @aligned(ptr %memory)
  %rest = call ptr @list(ptr %inputs, i64 %inputs.count, ptr %arena)
  call ptr @list(ptr %results, i64 %results.count, ptr %rest)
  %first = insertvalue %Call zeroinitializer, ptr %frame, 2
  store %Call %first, ptr %call
  call void %fn(ptr %call, ptr %arena, i64 0)
  %last = load %Call, ptr %call
  %failure = extractvalue %Call %last, 0
  %sound = icmp eq ptr %failure, null
  br i1 %sound, label %done, label %failed
failed:
  %code = extractvalue %Call %last, 1
  %raised = call ptr %python(ptr %frame, ptr %failure, i64 %code)
  ret ptr %raised
done:
  ret ptr null
}

; Runs shares of the groups until none is left.
define internal void @work(ptr %job, ptr %arena) {
entry:
  %fixed = load %Terms, ptr %job
  %call = extractvalue %Terms %fixed, 0
  %fn = extractvalue %Terms %fixed, 1
  %groups = extractvalue %Terms %fixed, 4
  %share = extractvalue %Terms %fixed, 5
  %next.at = getelementptr %Job, ptr %job, i32 0, i32 6
  %left.at = getelementptr %Job, ptr %job, i32 0, i32 7
  br label %claim
claim:
  %first = atomicrmw add ptr %next.at, i64 %share monotonic
  %any = icmp slt i64 %first, %groups
  br i1 %any, label %start, label %done
start:
  %after = add i64 %first, %share
  %end = call i64 @llvm.smin.i64(i64 %after, i64 %groups)
  br label %group
group:
  %i = phi i64 [%first, %start], [%next, %group]
  call void %fn(ptr %call, ptr %arena, i64 %i)
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %group, label %count
count:
  %made = sub i64 %end, %first
  %left = atomicrmw sub ptr %left.at, i64 %made acq_rel
  %all = icmp eq i64 %left, %made
  br i1 %all, label %wake, label %claim
wake:
  %lock.at = getelementptr %Job, ptr %job, i32 0, i32 9
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; A helper may start long after the call has ended, so the last holder frees the job.
define internal void @leave(ptr %job) {
  %holders.at = getelementptr %Job, ptr %job, i32 0, i32 8
  %holders = atomicrmw sub ptr %holders.at, i64 1 acq_rel
  %last = icmp eq i64 %holders, 1
  br i1 %last, label %free, label %done
free:
  %lock.at = getelementptr %Job, ptr %job, i32 0, i32 9
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  call void @PyThread_free_lock(ptr %lock)
  call void @PyMem_RawFree(ptr %job)
  br label %done
done:
  ret void
}

; A helper has an arena of its own. The job ends with the addresses that start it.
define internal void @help(ptr %job) {
  %bytes.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %bytes = load i64, ptr %bytes.at
  %room = add i64 %bytes, 64
  %memory = call ptr @PyMem_RawMalloc(i64 %room)
  %none = icmp eq ptr %memory, null
  br i1 %none, label %done, label %join
join:
  %arena = call ptr @aligned(ptr %memory)
  %table.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %table = load i64, ptr %table.at
  %addresses = getelementptr %Job, ptr %job, i32 1
  call void @llvm.memcpy.p0.p0.i64(ptr %arena, ptr %addresses, i64 %table, i1 false)
  call void @work(ptr %job, ptr %arena)
  call void @PyMem_RawFree(ptr %memory)
  br label %done
done:
  call void @leave(ptr %job)
  ret void
}

; How many threads XLA has for this call. A batch within a batch gets one.
define internal i64 @threads(ptr %call) {
  %args = alloca %CountArgs
  %count = alloca i64
  %state = load %Call, ptr %call
  %busy = extractvalue %Call %state, 3
  %nested = icmp ne i64 %busy, 0
  br i1 %nested, label %alone, label %ask
alone:
  ret i64 1
ask:
  store i64 1, ptr %count
  %count.at = getelementptr %CountArgs, ptr %args, i32 0, i32 3
  store ptr %count, ptr %count.at
  %frame = extractvalue %Call %state, 2
  %error = call ptr @xla(ptr %frame, i64 12, ptr %args, i64 32)
  call void @ignore(ptr %frame, ptr %error)
  %threads = load i64, ptr %count
  ret i64 %threads
}

; Calls fn(call, arena, i) for each group i. The caller works too, and waits only for
; groups that a helper has begun, so a pool that is full holds nothing up. The helpers'
; arenas take at most 1 GiB.
define void @implicit_ad_in_parallel(ptr %call, ptr %fn, ptr %arena, i64 %bytes, i64 %count, i64 %groups) {
entry:
  %task = alloca %TaskArgs
  %threads = call i64 @threads(ptr %call)
  %useful = call i64 @llvm.smin.i64(i64 %threads, i64 %groups)
  %others = sub i64 %useful, 1
  %affordable = udiv i64 1073741824, %bytes
  %helpers = call i64 @llvm.smin.i64(i64 %others, i64 %affordable)
  %several = icmp sgt i64 %helpers, 0
  br i1 %several, label %allocate, label %alone
allocate:
  %table = mul i64 %count, 8
  %size = add i64 %table, 80
  %job = call ptr @PyMem_RawMalloc(i64 %size)
  %no.job = icmp eq ptr %job, null
  br i1 %no.job, label %alone, label %locking
locking:
  %lock = call ptr @PyThread_allocate_lock()
  %no.lock = icmp eq ptr %lock, null
  br i1 %no.lock, label %abandon, label %post
abandon:
  call void @PyMem_RawFree(ptr %job)
  br label %alone
alone:
  %i = phi i64 [0, %entry], [0, %allocate], [0, %abandon], [%next, %alone]
  call void %fn(ptr %call, ptr %arena, i64 %i)
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %groups
  br i1 %more, label %alone, label %done
post:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  ; With 32 shares each, the threads end within a thirtieth of each other.
  %shares = mul i64 %useful, 32
  %whole = udiv i64 %groups, %shares
  %share = call i64 @llvm.smax.i64(i64 %whole, i64 1)
  %holders = add i64 %helpers, 1
  %j0 = insertvalue %Job zeroinitializer, ptr %call, 0
  %j1 = insertvalue %Job %j0, ptr %fn, 1
  %j2 = insertvalue %Job %j1, i64 %bytes, 2
  %j3 = insertvalue %Job %j2, i64 %table, 3
  %j4 = insertvalue %Job %j3, i64 %groups, 4
  %j5 = insertvalue %Job %j4, i64 %share, 5
  %j7 = insertvalue %Job %j5, i64 %groups, 7
  %j8 = insertvalue %Job %j7, i64 %holders, 8
  %j9 = insertvalue %Job %j8, ptr %lock, 9
  store %Job %j9, ptr %job
  %addresses = getelementptr %Job, ptr %job, i32 1
  call void @llvm.memcpy.p0.p0.i64(ptr %addresses, ptr %arena, i64 %table, i1 false)
  %busy = getelementptr %Call, ptr %call, i32 0, i32 3
  store i64 1, ptr %busy
  %frame.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %frame = load ptr, ptr %frame.at
  %t3 = insertvalue %TaskArgs zeroinitializer, ptr @help, 3
  %t4 = insertvalue %TaskArgs %t3, ptr %job, 4
  store %TaskArgs %t4, ptr %task
  br label %schedule
schedule:
  %k = phi i64 [0, %post], [%later, %scheduled]
  %error = call ptr @xla(ptr %frame, i64 11, ptr %task, i64 40)
  %taken = icmp eq ptr %error, null
  br i1 %taken, label %scheduled, label %refused
refused:
  call void @ignore(ptr %frame, ptr %error)
  call void @leave(ptr %job)
  br label %scheduled
scheduled:
  %later = add i64 %k, 1
  %again = icmp slt i64 %later, %helpers
  br i1 %again, label %schedule, label %join
join:
  call void @work(ptr %job, ptr %arena)
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  store i64 0, ptr %busy
  call void @leave(ptr %job)
  br label %done
done:
  ret void
}
