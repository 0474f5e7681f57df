; The digest's CPU kernel. cpu_kernel.py fills in the placeholders and compiles it for the processor at hand.
;
; A 64-bit lane holds an even word (low half) and an odd word (high half). Summing whole lanes and their high halves
; gives the low halves' sum too, and summing those sums at every step gives the index-weighted sum with no product.

@even_keys = internal constant [512 x i64] [$even_keys], align 64
@odd_keys = internal constant [512 x i64] [$odd_keys], align 64

declare i64 @llvm.vector.reduce.add.v${lanes}i64($V)
declare i64 @llvm.vector.reduce.xor.v${lanes}i64($V)
declare i64 @llvm.umin.i64(i64, i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare ptr @PyLong_AsVoidPtr(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)

define internal i64 @block_key(i64 %block) nounwind {
  %number = add i64 %block, 1025
  %a = mul i64 %number, $splitmix_step
  %a.shifted = lshr i64 %a, 30
  %a.mixed = xor i64 %a, %a.shifted
  %b = mul i64 %a.mixed, $splitmix_first
  %b.shifted = lshr i64 %b, 27
  %b.mixed = xor i64 %b, %b.shifted
  %c = mul i64 %b.mixed, $splitmix_second
  %c.shifted = lshr i64 %c, 31
  %c.mixed = xor i64 %c, %c.shifted
  %key = or i64 %c.mixed, 1
  ret i64 %key
}

; Adds the tensor's pairs of words from %first to %end, a positive number of whole vectors, to the digest at %out.
; They lie at %data.
define internal void @add_vectors(ptr %data, i64 %first, i64 %end, ptr %out) nounwind {
entry:
  %back = sub i64 0, %first
  %origin = getelementptr i64, ptr %data, i64 %back
  br label %block

block:
  %block.pair = phi i64 [%first, %entry], [%pair.next, %block.done]
  %block.sum = phi $V [zeroinitializer, %entry], [%sum.next, %block.done]
  %block.odd = phi $V [zeroinitializer, %entry], [%odd.next, %block.done]
  %block.sums = phi $V [zeroinitializer, %entry], [%sums.next, %block.done]
  %block.odds = phi $V [zeroinitializer, %entry], [%odds.next, %block.done]
  %block.xor = phi $V [zeroinitializer, %entry], [%xor.next, %block.done]
  %s2 = phi i64 [0, %entry], [%s2.next, %block.done]
  %number = lshr i64 %block.pair, 9
  %key = call i64 @block_key(i64 %number)
  %block.last = or i64 %block.pair, 511
  %block.after = add i64 %block.last, 1
  %block.end = call i64 @llvm.umin.i64(i64 %block.after, i64 %end)
  br label %vector

vector:
  %pair = phi i64 [%block.pair, %block], [%pair.next, %vector]
  %sum = phi $V [%block.sum, %block], [%sum.next, %vector]
  %odd = phi $V [%block.odd, %block], [%odd.next, %vector]
  %sums = phi $V [%block.sums, %block], [%sums.next, %vector]
  %odds = phi $V [%block.odds, %block], [%odds.next, %vector]
  %xor = phi $V [%block.xor, %block], [%xor.next, %vector]
  %keyed = phi $V [zeroinitializer, %block], [%keyed.next, %vector]
  %address = getelementptr i64, ptr %origin, i64 %pair
  %ahead = getelementptr i8, ptr %address, i64 $prefetch_bytes
  call void @llvm.prefetch.p0(ptr %ahead, i32 0, i32 2, i32 1)
  %pairs = load $V, ptr %address, align 1
  %low = and $V %pairs, splat (i64 4294967295)
  %high = lshr $V %pairs, splat (i64 32)
  %sum.next = add $V %sum, %pairs
  %odd.next = add $V %odd, %high
  %sums.next = add $V %sums, %sum.next
  %odds.next = add $V %odds, %odd.next
  %xor.next = xor $V %xor, %pairs
  %place = and i64 %pair, 511
  %low.address = getelementptr i64, ptr @even_keys, i64 %place
  %high.address = getelementptr i64, ptr @odd_keys, i64 %place
  %low.loaded = load $V, ptr %low.address
  %high.loaded = load $V, ptr %high.address
  ; The masks change nothing, but let the compiler choose the 32-bit multiplication.
  %low.key = and $V %low.loaded, splat (i64 4294967295)
  %high.key = and $V %high.loaded, splat (i64 4294967295)
  %low.keyed = mul $V %low, %low.key
  %high.keyed = mul $V %high, %high.key
  %both.keyed = add $V %low.keyed, %high.keyed
  %keyed.next = add $V %keyed, %both.keyed
  %pair.next = add i64 %pair, $lanes
  %more.vectors = icmp ult i64 %pair.next, %block.end
  br i1 %more.vectors, label %vector, label %block.done

block.done:
  %keyed.total = call i64 @llvm.vector.reduce.add.v${lanes}i64($V %keyed.next)
  %keyed.block = mul i64 %keyed.total, %key
  %s2.next = add i64 %s2, %keyed.block
  %more.blocks = icmp ult i64 %pair.next, %end
  br i1 %more.blocks, label %block, label %done

done:
  ; even + odd = (even + 2^32 odd) - (2^32 - 1) odd
  %excess = mul $V %odd.next, splat (i64 4294967295)
  %words = sub $V %sum.next, %excess
  %excesses = mul $V %odds.next, splat (i64 4294967295)
  %running = sub $V %sums.next, %excesses
  ; A lane's pair is %end + lane - lanes * (the number of running sums that hold it).
  %s0 = call i64 @llvm.vector.reduce.add.v${lanes}i64($V %words)
  %by.lane = mul $V %words, <$lane_numbers>
  %by.step = mul $V %running, splat (i64 $lanes)
  %by.pair = sub $V %by.lane, %by.step
  %by.even = shl $V %by.pair, splat (i64 1)
  %by.word = add $V %by.even, %odd.next
  %s1.relative = call i64 @llvm.vector.reduce.add.v${lanes}i64($V %by.word)
  %end.word = shl i64 %end, 1
  %s1.base = mul i64 %s0, %end.word
  %s1 = add i64 %s1.base, %s1.relative
  %x = call i64 @llvm.vector.reduce.xor.v${lanes}i64($V %xor.next)
  %new.0 = insertelement <4 x i64> zeroinitializer, i64 %s0, i32 0
  %new.1 = insertelement <4 x i64> %new.0, i64 %s1, i32 1
  %new.2 = insertelement <4 x i64> %new.1, i64 %s2.next, i32 2
  %old = load <4 x i64>, ptr %out, align 8
  %added = add <4 x i64> %old, %new.2
  %x.old = extractelement <4 x i64> %old, i32 3
  %x.new = xor i64 %x.old, %x
  %new = insertelement <4 x i64> %added, i64 %x.new, i32 3
  store <4 x i64> %new, ptr %out, align 8
  ret void
}

; Writes to %out the share in the digest of the tensor's bytes from %start, a multiple of 64, to %stop.
define void @digest_range(ptr %tensor, i64 %start, i64 %stop, ptr %out) nounwind {
entry:
  %padded = alloca $V
  store <4 x i64> zeroinitializer, ptr %out, align 8
  %whole = and i64 %stop, -$vector_bytes
  %first = lshr i64 %start, 3
  %end = lshr i64 %whole, 3
  %has.vectors = icmp ult i64 %start, %whole
  br i1 %has.vectors, label %vectors, label %rest

vectors:
  %data = getelementptr i8, ptr %tensor, i64 %start
  call void @add_vectors(ptr %data, i64 %first, i64 %end, ptr %out)
  br label %rest

rest:
  %left = sub i64 %stop, %whole
  %has.tail = icmp ne i64 %left, 0
  br i1 %has.tail, label %tail, label %done

tail:
  store $V zeroinitializer, ptr %padded
  %tail.data = getelementptr i8, ptr %tensor, i64 %whole
  call void @llvm.memcpy.p0.p0.i64(ptr %padded, ptr %tail.data, i64 %left, i1 false)
  %tail.end = add i64 %end, $lanes
  call void @add_vectors(ptr %padded, i64 %end, i64 %tail.end, ptr %out)
  br label %done

done:
  ret void
}

; A Python built-in function (METH_FASTCALL): (address, size) to 32 bytes.
define ptr @digest_one(ptr %self, ptr %arguments, i64 %count) nounwind {
  %out = alloca <4 x i64>
  %address.object = load ptr, ptr %arguments
  %second = getelementptr ptr, ptr %arguments, i64 1
  %size.object = load ptr, ptr %second
  %address = call ptr @PyLong_AsVoidPtr(ptr %address.object)
  %size = call i64 @PyLong_AsLongLong(ptr %size.object)
  call void @digest_range(ptr %address, i64 0, i64 %size, ptr %out)
  %value = call ptr @PyBytes_FromStringAndSize(ptr %out, i64 32)
  ret ptr %value
}

; Any number of threads run this on one job of 64-bit numbers: the next ticket, the count of tensors, an address and a
; size for each, then a zeroed digest for each. A ticket stands for one chunk of one tensor.
define void @digest_job(ptr %job) nounwind {
entry:
  %share = alloca <4 x i64>
  %count.address = getelementptr i64, ptr %job, i64 1
  %count = load i64, ptr %count.address
  %spans = getelementptr i64, ptr %job, i64 2
  %digests = getelementptr [2 x i64], ptr %spans, i64 %count
  br label %take

take:
  %take.tensor = phi i64 [0, %entry], [%tensor, %work]
  %take.passed = phi i64 [0, %entry], [%passed, %work]
  %ticket = atomicrmw add ptr %job, i64 1 monotonic
  br label %seek

seek:
  %tensor = phi i64 [%take.tensor, %take], [%tensor.next, %measure]
  %passed = phi i64 [%take.passed, %take], [%passed.next, %measure]
  %exists = icmp ult i64 %tensor, %count
  br i1 %exists, label %measure, label %done

measure:
  %size.address = getelementptr [2 x i64], ptr %spans, i64 %tensor, i64 1
  %size = load i64, ptr %size.address
  %size.over = add i64 %size, $chunk_bytes
  %size.rounded = sub i64 %size.over, 1
  %chunks = udiv i64 %size.rounded, $chunk_bytes
  %passed.next = add i64 %passed, %chunks
  %tensor.next = add i64 %tensor, 1
  %found = icmp ult i64 %ticket, %passed.next
  br i1 %found, label %work, label %seek

work:
  %data.address = getelementptr [2 x i64], ptr %spans, i64 %tensor
  %data = load ptr, ptr %data.address
  %chunk = sub i64 %ticket, %passed
  %start = mul i64 %chunk, $chunk_bytes
  %limit = add i64 %start, $chunk_bytes
  %stop = call i64 @llvm.umin.i64(i64 %limit, i64 %size)
  call void @digest_range(ptr %data, i64 %start, i64 %stop, ptr %share)
  %values = load <4 x i64>, ptr %share
  %s0 = extractelement <4 x i64> %values, i32 0
  %s1 = extractelement <4 x i64> %values, i32 1
  %s2 = extractelement <4 x i64> %values, i32 2
  %x = extractelement <4 x i64> %values, i32 3
  %s0.address = getelementptr [4 x i64], ptr %digests, i64 %tensor, i64 0
  %s1.address = getelementptr [4 x i64], ptr %digests, i64 %tensor, i64 1
  %s2.address = getelementptr [4 x i64], ptr %digests, i64 %tensor, i64 2
  %x.address = getelementptr [4 x i64], ptr %digests, i64 %tensor, i64 3
  atomicrmw add ptr %s0.address, i64 %s0 monotonic
  atomicrmw add ptr %s1.address, i64 %s1 monotonic
  atomicrmw add ptr %s2.address, i64 %s2 monotonic
  atomicrmw xor ptr %x.address, i64 %x monotonic
  br label %take

done:
  ret void
}
